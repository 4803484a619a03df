"""`fedsafe doctor`: find what is wrong with a set-up before a long run does."""

from pathlib import Path

import click

from fedsafe_plugins.audit.text import visible
from fedsafe_plugins.doctor.findings import Findings


@click.command("doctor")
@click.argument("target", required=False)
@click.option("--clients", type=click.IntRange(min=1), help="The number of replies in a round.")
@click.option(
    "--model",
    type=click.Path(path_type=Path),
    help="A .safetensors file of the state that the run starts from.",
)
def command(target: str | None, clients: int | None, model: Path | None) -> None:
    """Check a set-up before a long run, and report every problem with its fix.

    TARGET is defense names (a,b), a config file, FedML's YAML, or a Flower app's folder.
    Nothing is changed or trained. The exit code is 1 if there is a problem.
    """
    from fedsafe_plugins.doctor.packages import check_core

    findings = Findings()
    if check_core(findings):
        from fedsafe_plugins.doctor.targets import check_target

        check_target(findings, target, clients, model)
    for label, colour, lines in (
        ("", None, findings.facts),
        ("warning: ", "yellow", findings.warnings),
        ("problem: ", "red", findings.problems),
    ):
        for line in dict.fromkeys(lines):
            click.echo(click.style(label, fg=colour) + visible(line.strip()))
    count = len(set(findings.problems))
    click.secho(f"{count or 'No'} problem{'' if count == 1 else 's'} found.", bold=True)
    if count:
        raise click.exceptions.Exit(1)
