"""`fedsafe report`: what the guard decided in a run."""

import json
from pathlib import Path

import click

from fedsafe_plugins.cli.common import echo_text

JSON_VERSION = 1


@click.command("report")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON, for scripts.")
@click.option(
    "--csv",
    "csv_path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also write the per-client table to this file.",
)
@click.option("--no-page", is_flag=True, help="Don't write DIR/report.html.")
def command(folder: Path, as_json: bool, csv_path: Path | None, no_page: bool) -> None:
    """Explain a run: who was distrusted, when and why.

    DIR is the run's output_dir, or its log, and the run may still be going. Prints a summary, and
    writes DIR/report.html, which works offline.
    """
    from fedsafe_plugins.audit.report.page import NEEDS_EXTRA, can_render, save_page
    from fedsafe_plugins.audit.report.reader import log_path, read_log
    from fedsafe_plugins.audit.report.spreadsheet import write_csv
    from fedsafe_plugins.audit.report.summary import summarise
    from fedsafe_plugins.audit.report.terminal import describe

    run = read_log(folder)
    summary = summarise(run)
    if csv_path:
        if csv_path.exists() and csv_path.samefile(log_path(folder)):
            raise click.ClickException(f"{csv_path} is the run's log. Give --csv another file.")
        write_csv(summary, csv_path)
    page = save_page(run, summary, folder) if not no_page and can_render() else None
    if as_json:
        click.echo(
            json.dumps({"version": JSON_VERSION, "page": page, **vars(summary)}, default=str)
        )
    else:
        echo_text(describe(summary) + (f"\n\nReport: {page}" if page else ""))
    if not (page or no_page):
        click.echo(NEEDS_EXTRA, err=True)
