"""`fedsafe suite`."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fedsafe_plugins.cli import simulating
from fedsafe_plugins.cli.common import FILE, NEW_FOLDER

if TYPE_CHECKING:
    from fedsafe_plugins.lab.suite.definition import Case, Suite
    from fedsafe_plugins.lab.suite.results import Result

# The table has twelve columns, which a narrower console would cut off.
TABLE_WIDTH = 140

_data = click.option(
    "--data", type=NEW_FOLDER, default="data", show_default=True, help="The folder of data sets."
)
_output = click.option(
    "--output",
    type=NEW_FOLDER,
    default="runs/suite",
    show_default=True,
    help="Where results go, and where a run resumes from.",
)


def _run_options(function: Callable[..., None]) -> Callable[..., None]:
    for option in (
        simulating.ray,
        simulating.jobs,
        _output,
        _data,
        click.option("--suite", "file", type=FILE, help="Your own suite.  [default: the standard]"),
        click.option(
            "--seed",
            "seeds",
            type=click.IntRange(min=0),
            multiple=True,
            default=[1],
            help="May be repeated.  [default: 1]",
        ),
        click.option("--family", "families", multiple=True, help="Only these. May be repeated."),
        click.option(
            "--defense",
            "defenses",
            multiple=True,
            help="A name, my.module:MyDefense, or an entry such as '{name: krum, malicious: 20%}'. "
            "May be repeated.  [default: all in the suite]",
        ),
    ):
        function = option(function)
    return function


@click.group()
def command() -> None:
    """Score defenses on the standard suite of tasks and attacks."""


@command.command("data")
@_data
def build(data: Path) -> None:
    """Download the suite's data sets from their public sources, and prepare them."""
    simulating.require_lab_extra()
    from fedsafe_plugins.lab.suite.data import build_data

    build_data(data, click.echo)
    click.echo(f"The data is ready in {data}.")


@command.command()
@click.option("--half", type=click.Choice(["tuning", "reporting"]), help="[default: both]")
@click.option("--server", is_flag=True, help="Lend the server's examples to every defense.")
@_run_options
def run(
    half: str | None,
    server: bool,
    defenses: Sequence[str],
    families: Sequence[str],
    seeds: Sequence[int],
    file: Path | None,
    **where: Any,
) -> None:
    """Run the suite, and write its results, table and picture."""
    suite, cases, runner = _prepare(file, half, families, where)
    from fedsafe_plugins.config.files import parse_text
    from fedsafe_plugins.lab.suite.results import write_results
    from fedsafe_plugins.lab.suite.running import run_suite

    entries = {
        label: suite.defenses[label][0] if label in suite.defenses else parse_text(label)
        for label in defenses or suite.defenses
    }
    if None in entries.values():
        raise click.ClickException("A --defense is empty. For screening alone, give '[]'.")
    results = run_suite(cases, entries, list(dict.fromkeys(seeds)), runner, server)
    write_results(runner.output / "results.csv", results)
    _summarise(results, runner.output)
    click.echo(runner.reuse)


@command.command()
@_run_options
def tune(
    defenses: Sequence[str],
    families: Sequence[str],
    seeds: Sequence[int],
    file: Path | None,
    **where: Any,
) -> None:
    """Try each defense's listed settings on the tuning half, and say which is best."""
    suite, cases, runner = _prepare(file, "tuning", families, where)
    from fedsafe_hooks.errors import unknown_name
    from fedsafe_plugins.lab.suite.results import write_csv
    from fedsafe_plugins.lab.suite.running import run_suite
    from fedsafe_plugins.lab.suite.summary import mean_damage, rank

    if unknown := [name for name in defenses if name not in suite.defenses]:
        raise click.ClickException(unknown_name("defense", unknown[0], suite.defenses))
    tried = {
        name: list(map(json.dumps, suite.defenses[name])) for name in defenses or suite.defenses
    }
    entries = {text: json.loads(text) for texts in tried.values() for text in texts}
    ranking = rank(run_suite(cases, entries, list(dict.fromkeys(seeds)), runner), "tuning")
    damage = {results[0].defense: round(mean_damage(results), 2) for results in ranking.values()}
    rows = [[name, text, damage[text]] for name, texts in tried.items() for text in texts]
    write_csv(runner.output / "tuning.csv", ["defense", "setting", "mean_damage"], rows)
    for name, texts in tried.items():
        best = min(texts, key=damage.__getitem__)
        advice = "" if best == texts[0] else " List it first in the suite."
        click.echo(f"{name}: {best} has the least mean damage, {damage[best]:.1f}.{advice}")
    click.echo(f"{runner.reuse} Every setting's figure is in {runner.output / 'tuning.csv'}")


@command.command()
@click.argument("files", type=FILE, nargs=-1, required=True)
@click.option("--output", type=NEW_FOLDER, help="Also write the table and the picture there.")
def table(files: Sequence[Path], output: Path | None) -> None:
    """Compare the results in some CSV files, on the cells that they have in common."""
    simulating.require_lab_extra()
    from fedsafe_plugins.lab.suite.results import read_results
    from fedsafe_plugins.lab.suite.summary import disagreements

    results = [result for file in files for result in read_results(file)]
    if odd := disagreements(results):
        raise click.ClickException(
            f"These files are of different tasks: {odd[0].cell[:2]} has another "
            "accuracy with no defense in each. Run the defenses on the same suite and data."
        )
    _summarise(results, output)


def _prepare(
    file: Path | None, half: str | None, families: Sequence[str], where: dict[str, Any]
) -> "tuple[Suite, list[Case], simulating.Runner]":
    simulating.require_lab_extra()
    from fedsafe_plugins.lab.suite.data import FILES
    from fedsafe_plugins.lab.suite.definition import STANDARD, read_suite

    simulating.import_from(*([file.parent] if file else []), Path())
    suite, runner = read_suite(file or STANDARD), simulating.Runner(**where)
    cases = suite.cases(half, families)
    for name in dict.fromkeys(case.setting.data for case in cases):
        if any(str(x).startswith(name) for x in FILES) and not (runner.data / name).exists():
            raise click.ClickException(
                f"{runner.data / name} is missing. Run `fedsafe suite data --data {runner.data}` "
                "first, or start with `--family digits-mlp`, which needs no download."
            )
    return suite, cases, runner


def _summarise(results: "Sequence[Result]", output: Path | None) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    from fedsafe_plugins.lab.suite.summary import HALVES, coverage, markdown, plot, rank, table

    rankings = {half: ranking for half in HALVES if (ranking := rank(results, half))}
    if not rankings:
        raise click.ClickException("There are no results. Make some with `fedsafe suite run`.")
    console = Console(width=max(TABLE_WIDTH, Console().width), markup=False, highlight=False)
    for half, ranking in rankings.items():
        (first, *others), rows = table(ranking)
        columns = (Column(heading, justify="right", max_width=10) for heading in others)
        shown = Table(Column(first, overflow="fold"), *columns, box=None, padding=(0, 0, 0, 1))
        for row in rows:
            shown.add_row(*row)
        console.print(f"The {half} half. {coverage(ranking)}\n", shown, "")
    click.echo("Damage is in points, and false alarms are in percent. Lower is better.")
    if output:
        output.mkdir(parents=True, exist_ok=True)
        text = "\n".join(f"## The {half} half\n\n{markdown(x)}" for half, x in rankings.items())
        (output / "table.md").write_text(text, encoding="utf-8")
        for half in HALVES:
            (output / f"{half}.png").unlink(missing_ok=True)
        for half, ranking in rankings.items():
            plot(ranking, output / f"{half}.png")
        click.echo(f"The table and the pictures are in {output}")
