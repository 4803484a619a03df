"""What `fedsafe bench` and `fedsafe suite` share."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedsafe_plugins.doctor.packages import why_no_ray

if TYPE_CHECKING:
    from fedsafe_plugins.lab.cell import Cell
    from fedsafe_plugins.lab.detection import Measures

jobs = click.option("--jobs", default=-1, help="Cells to run at once.  [default: one per core]")
ray = click.option("--ray", metavar="ADDRESS", help="Run the cells on this Ray cluster.")


def require_lab_extra() -> None:
    """Refuse to go on without the packages that benchmarks need."""
    if not find_spec("matplotlib"):
        raise click.ClickException("This needs: pip install 'fedsafe-plugins[lab]'")


def import_from(*folders: Path) -> None:
    """Let a file name models, attacks and defenses that lie in these folders."""
    sys.path += [path for folder in folders if (path := str(folder.absolute())) not in sys.path]


@dataclass
class Runner:
    """Runs cells with a progress bar, and counts the results that it could reuse."""

    data: Path
    output: Path
    jobs: int
    ray: str | None
    _total: int = field(default=0, init=False)
    _reused: int = field(default=0, init=False)

    def __call__(self, cells: "Sequence[Cell]") -> "dict[str, Measures]":
        from rich.progress import MofNCompleteColumn, Progress

        from fedsafe_plugins.lab.runner import run_cells

        if self.jobs == 0:
            raise click.ClickException("--jobs can't be 0. Leave it out for one per core.")
        total = len({cell.key for cell in cells})
        with (
            self._backend(),
            Progress(*Progress.get_default_columns(), MofNCompleteColumn()) as bar,
        ):
            task = bar.add_task("cells", total=total)
            results, reused = run_cells(
                cells,
                self.data.absolute(),
                self.output.absolute(),
                self.jobs,
                lambda done: bar.update(task, completed=done),
            )
        self._total += total
        self._reused += reused
        return results

    @property
    def reuse(self) -> str:
        """A sentence for the end of the command."""
        computed = self._total - self._reused
        return f"Reused {self._reused} of {self._total} results, and computed {computed}."

    @contextmanager
    def _backend(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.ray:
                if not find_spec("ray"):
                    raise click.ClickException(why_no_ray() or "--ray needs: pip install ray")
                import joblib
                from ray import init
                from ray.util.joblib import register_ray

                stack.enter_context(init(self.ray))
                register_ray()
                stack.enter_context(joblib.parallel_config(backend="ray"))
            yield
