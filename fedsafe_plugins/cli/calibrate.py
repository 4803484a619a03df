"""`fedsafe calibrate`: which threshold suits a federation."""

import json
import math
from pathlib import Path

import click

from fedsafe_plugins.cli.common import echo_text

JSON_VERSION = 1


@click.command("calibrate")
@click.argument("run", type=click.Path(path_type=Path))
@click.option("--honest", metavar="ID", multiple=True, help="A client that you know to be honest.")
@click.option("--bad", metavar="ID", multiple=True, help="A client that you know to be bad.")
@click.option("--all-honest", is_flag=True, help="Every client is honest, except those in --bad.")
@click.option(
    "--threshold", "shown", type=float, multiple=True, help="Add this threshold to the table."
)
@click.option(
    "--defense",
    type=click.Choice(["auto", "fedrace"]),
    help="Which one to calibrate, if the run lists both.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON, for scripts.")
def command(
    run: Path,
    honest: tuple[str, ...],
    bad: tuple[str, ...],
    all_honest: bool,
    shown: tuple[float, ...],
    defense: str | None,
    as_json: bool,
) -> None:
    """Recommend a threshold from a monitored run.

    RUN is the run's output_dir, or its log. Shows whom each threshold of `auto` or `fedrace` would
    have flagged, and changes nothing. --honest, --bad and --threshold can be repeated.
    """
    from fedsafe_plugins.audit.calibration.advice import calibrate
    from fedsafe_plugins.audit.calibration.evidence import gather
    from fedsafe_plugins.audit.calibration.terminal import describe
    from fedsafe_plugins.audit.report.reader import read_log

    if not all(0 < threshold < math.inf for threshold in shown):
        raise click.BadParameter("It must be a number above 0.", param_hint="--threshold")
    result = calibrate(gather(read_log(run), defense, honest, bad, all_honest), shown)
    echo_text(
        json.dumps({"version": JSON_VERSION, **vars(result)}) if as_json else describe(result)
    )
