"""`fedsafe bench`."""

from pathlib import Path

import click

from fedsafe_plugins.cli import simulating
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
@simulating.jobs
@simulating.ray
def command(grid: Path, output: Path | None, data: Path | None, jobs: int, ray: str | None) -> None:
    """Simulate a grid of tasks, attacks, defenses and seeds."""
    simulating.require_lab_extra()
    from rich.console import Console
    from rich.markdown import Markdown

    from fedsafe_plugins.lab.grid import read_grids
    from fedsafe_plugins.lab.results import write_results

    simulating.import_from(grid.parent, Path())
    rows = read_grids(grid)
    output = (output or Path("runs", grid.stem)).absolute()
    runner = simulating.Runner(data or grid.parent, output, jobs, ray)
    Console().print(Markdown(write_results(rows, runner([row.cell for row in rows]), output)))
    click.echo(runner.reuse)
    click.echo(f"Mean ± standard deviation over seeds. The table, CSV and plots are in {output}")
