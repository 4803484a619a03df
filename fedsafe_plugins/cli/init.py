"""`fedsafe init`: turn a guard on in a Flower app."""

import difflib
from pathlib import Path

import click

from fedsafe_plugins.audit.text import visible
from fedsafe_plugins.doctor.findings import Findings

COLOURS = {"+": "green", "-": "red"}


@click.command("init")
@click.argument("app", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--config", help="Defense names (a,b), {key: value}, or a file. Default: the app's, or auto."
)
@click.option("--dry-run", is_flag=True, help="Show the edits, and make none.")
def command(app: Path, config: str | None, dry_run: bool) -> None:
    """Make the edits that defend a Flower app, and show them.

    APP is the folder with its pyproject.toml. Its code and dependencies are left alone, and
    private files are kept out of its bundle. Safe to repeat.
    """
    from fedsafe_plugins.doctor.packages import check_extra

    findings = Findings()
    for package in ("flwr", "tomlkit"):
        check_extra(findings, "init", "flower", package)
    if findings.problems:
        raise click.ClickException("\n".join(findings.problems))

    from fedsafe_flower.doctor.app import App
    from fedsafe_flower.doctor.edits import plan

    edits = plan(App(app), config)
    for edit in edits:
        name = str(app / edit.path.name)
        old, new = edit.old.splitlines(), edit.new.splitlines()
        for line in difflib.unified_diff(old, new, name, name, lineterm=""):
            # Between bars, so that spaces at either end stay spaces.
            click.secho(visible(f"|{line.expandtabs()}|")[1:-1], fg=COLOURS.get(line[0]))
        if not dry_run:
            _write(edit.path, edit.new)
        click.echo()
    if edits and dry_run:
        click.echo("Nothing was changed. Leave out --dry-run to make these edits.")
    else:
        done = "Done." if edits else "Nothing to change."
        click.echo(f"{done} Next, on the server: fedsafe doctor {visible(str(app))}")


def _write(path: Path, text: str) -> None:
    from fedsafe_plugins.storage.atomic import write_atomically

    target = path.resolve()
    mode = target.stat().st_mode if target.exists() else None
    write_atomically(target, text.encode())
    if mode:
        target.chmod(mode)
