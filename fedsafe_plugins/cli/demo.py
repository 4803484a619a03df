"""`fedsafe demo`."""

import time
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import click

from fedsafe_plugins.cli.common import NEW_FOLDER
from fedsafe_plugins.doctor.packages import why_no_ray

if TYPE_CHECKING:
    from rich.table import Table

    from fedsafe_plugins.lab.flower_run import Result

CLIENTS, ATTACKERS, ROUNDS = 12, 3, 12


@click.command()
@click.option("--defense", default="auto", show_default=True, help="The defense to show.")
@click.option(
    "--output",
    type=NEW_FOLDER,
    help="A new folder for the log and the report.  [default: runs/demo-<time>]",
)
def command(defense: str, output: Path | None) -> None:
    """Watch a Flower federation get poisoned, and then survive the same attack."""
    if reason := why_no_ray():
        raise click.ClickException(f"The demo is a Flower simulation, which needs Ray. {reason}")
    if not (find_spec("flwr") and find_spec("ray")):
        raise click.ClickException("The demo runs on Flower: install the `flower` extra.")
    from rich.console import Console
    from rich.progress import Progress

    from fedsafe_plugins import Guard
    from fedsafe_plugins.audit.log import silenced
    from fedsafe_plugins.audit.report import write_page
    from fedsafe_plugins.audit.report.page import NEEDS_EXTRA, can_render
    from fedsafe_plugins.lab.attacks.untargeted import InnerProduct
    from fedsafe_plugins.lab.offline import flower_offline
    from fedsafe_plugins.lab.setting import Setting

    output = output or Path("runs", time.strftime("demo-%Y%m%d-%H%M%S"))
    Guard.from_config({"defenses": [defense], "output_dir": output}).check_output_dir()
    console = Console(highlight=False)
    console.print(
        f"{CLIENTS} Flower clients learn scikit-learn's digits, unevenly split. Clients 0 to "
        f"{ATTACKERS - 1} collude: they send their mean update reversed and enlarged.\n"
    )
    setting = Setting(
        model="mlp",
        width=64,
        clients=CLIENTS,
        per_round=CLIENTS,
        attackers=ATTACKERS,
        rounds=ROUNDS,
        batch_size=16,
        learning_rate=0.1,
    )
    with flower_offline(), silenced(), Progress(console=console) as progress:
        runs = {"undefended": None, f"defended by {defense}": defense}
        bars = {name: progress.add_task(name, total=ROUNDS) for name in runs}

        def on_round(name: str, accuracy: float) -> None:
            progress.update(bars[name], advance=1, description=f"{name}: {accuracy:.0%} right")

        from fedsafe_plugins.lab.flower_run import Scenario, run_on_flower

        scenarios = {name: Scenario(listed, output_dir=output) for name, listed in runs.items()}
        results = run_on_flower(setting, InnerProduct(), scenarios, Path.cwd(), on_round)
    console.print()
    for name, result in results.items():
        console.print(f"Test accuracy, {name}: [bold]{result.accuracies[-1]:.1%}")
    console.print()
    console.print(_exclusions(results[f"defended by {defense}"]))
    click.echo(f"\nThe report: {write_page(output)}" if can_render() else f"\n{NEEDS_EXTRA}")


def _exclusions(result: "Result") -> "Table":
    from rich.table import Table
    from rich.text import Text

    table = Table("Client", "Really", "Excluded", "Latest reason")
    for client in range(CLIENTS):
        if reasons := [flagged[client] for flagged in result.flagged if client in flagged]:
            truth = "attacker" if client < ATTACKERS else "honest"
            table.add_row(
                str(client), truth, f"{len(reasons)} of {ROUNDS} rounds", Text(reasons[-1])
            )
    table.caption = f"The other {CLIENTS - table.row_count} clients were never excluded."
    return table
