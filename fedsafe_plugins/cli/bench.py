"""`fedsafe bench`."""

from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import click

from fedsafe_plugins.cli.common import FILE, FOLDER, NEW_FOLDER


@click.command()
@click.argument("grid", type=FILE)
@click.option(
    "--output",
    type=NEW_FOLDER,
    help="Where results go, and where a run resumes from.  [default: runs/<the grid's name>]",
)
@click.option(
    "--data",
    type=FOLDER,
    help="The folder that the grid's data paths are relative to.  [default: the grid's]",
)
@click.option("--jobs", default=-1, help="Cells to run at once.  [default: one a core]")
@click.option("--ray", "ray_address", metavar="ADDRESS", help="Run the cells on this Ray cluster.")
def command(
    grid: Path, output: Path | None, data: Path | None, jobs: int, ray_address: str | None
) -> None:
    """Simulate a grid of tasks, attacks, defenses and seeds."""
    if not find_spec("matplotlib") or (ray_address and not find_spec("ray")):
        raise click.ClickException("Install the `lab` extra, and for --ray, ray as well.")
    from rich.console import Console
    from rich.markdown import Markdown
    from rich.progress import MofNCompleteColumn, Progress

    from fedsafe_plugins.lab.grid import read_grids
    from fedsafe_plugins.lab.results import write_results
    from fedsafe_plugins.lab.runner import run_cells

    rows = read_grids(grid)
    cells = list({row.cell.key: row.cell for row in rows}.values())
    output, data = (output or Path("runs", grid.stem)).absolute(), (data or grid.parent).absolute()
    with ExitStack() as stack:
        if ray_address:
            import joblib
            import ray
            from ray.util.joblib import register_ray

            stack.enter_context(ray.init(ray_address))
            register_ray()
            stack.enter_context(joblib.parallel_config(backend="ray"))
        progress = stack.enter_context(
            Progress(*Progress.get_default_columns(), MofNCompleteColumn())
        )
        bar = progress.add_task("cells", total=len(cells))
        results, reused = run_cells(
            cells, data, output, jobs, lambda done: progress.update(bar, completed=done)
        )
    Console().print(Markdown(write_results(rows, results, output)))
    click.echo(f"Reused {reused} of {len(cells)} results, and computed {len(cells) - reused}.")
    click.echo(f"Mean ± standard deviation over seeds. The table, CSV and plots are in {output}")
