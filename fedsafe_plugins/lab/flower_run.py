"""Runs of the lab's federation on Flower's real simulation runtime, through the adapter.

Import it inside `flower_offline()`: Flower reads its telemetry switch on import.
"""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, cast

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.serverapp.strategy.strategy_utils import sample_nodes
from flwr.simulation import run_simulation

import fedsafe_flower
from fedsafe_plugins.lab.attackers import Attackers
from fedsafe_plugins.lab.attacks import Attack
from fedsafe_plugins.lab.clients import RoundClients
from fedsafe_plugins.lab.federation import Federation
from fedsafe_plugins.lab.setting import Setting
from fedsafe_plugins.lab.tasks import load_task


@dataclass(frozen=True)
class Scenario:
    """One run. With no `defense` Flower's FedAvg is not wrapped at all."""

    defense: str | dict[str, Any] | None = None
    attackers_removed: bool = False
    seed: int = 0
    output_dir: Path | None = None


@dataclass
class Result:
    """Test accuracy after each round, and each round's reasons by flagged client."""

    accuracies: list[float] = field(default_factory=list)
    flagged: list[dict[int, str]] = field(default_factory=list)


def run_on_flower(
    setting: Setting,
    attack: Attack,
    scenarios: Mapping[str, Scenario],
    folder: Path,
    on_round: Callable[[str, float], None],
) -> dict[str, Result]:
    """Run the scenarios one after another, in one simulation, which is slow to start."""
    server, client = ServerApp(), ClientApp()
    results = {name: Result() for name in scenarios}

    @client.query()
    def identify(message: Message, context: Context) -> Message:
        record = ConfigRecord({"client": context.node_config["partition-id"]})
        return Message(RecordDict({"config": record}), reply_to=message)

    @client.train()
    def train(message: Message, context: Context) -> Message:
        return _reply(message, int(context.node_config["partition-id"]), setting, attack, folder)

    @server.main()
    def main(grid: Grid, context: Context) -> None:
        nodes = sample_nodes(grid, setting.clients, setting.clients)[0]
        replies = grid.send_and_receive([Message(RecordDict(), node, "query") for node in nodes])
        clients = {
            str(reply.metadata.src_node_id): cast(int, reply.content["config"]["client"])
            for reply in replies
        }
        for name, scenario in scenarios.items():
            federation = _federation(setting, folder, scenario.seed)
            _serve(grid, clients, federation, scenario, results[name], partial(on_round, name))

    # The backend's and the strategy's chatter would bury the verdicts.
    logging.getLogger("flwr").setLevel(logging.ERROR)
    backend = {"client_resources": {"num_cpus": 1}, "init_args": {"log_to_driver": False}}
    run_simulation(server, client, setting.clients, backend_config=backend)  # type: ignore[arg-type]
    return results


def _serve(
    grid: Grid,
    clients: Mapping[str, int],
    federation: Federation,
    scenario: Scenario,
    result: Result,
    on_round: Callable[[float], None],
) -> None:
    first = federation.setting.attackers if scenario.attackers_removed else 0

    class SeededFedAvg(FedAvg):
        """Samples by the seed rather than by node ids, which are new in each simulation."""

        def configure_train(
            self, server_round: int, *args: Any, **kwargs: Any
        ) -> Iterable[Message]:
            cohort = [client for client in federation.cohort(server_round) if client >= first]
            messages = super().configure_train(server_round, *args, **kwargs)
            return [m for m in messages if clients[str(m.metadata.dst_node_id)] in cohort]

    def evaluate(round: int, arrays: ArrayRecord) -> None:
        if round:
            state = arrays.to_torch_state_dict()
            result.accuracies.append(federation.accuracy(state))
            on_round(result.accuracies[-1])

    def watch(record: dict[str, Any]) -> None:
        flagged = {name: v["reasons"] for name, v in record["verdicts"].items() if v["flagged"]}
        result.flagged.append({int(name): reasons[-1] for name, reasons in flagged.items()})

    strategy = SeededFedAvg(fraction_evaluate=0)
    if scenario.defense:
        config = {
            "defenses": [scenario.defense],
            "observers": [watch],
            "names": dict(clients),
            "seed": scenario.seed,
            "output_dir": scenario.output_dir,
        }
        strategy = fedsafe_flower.defend(strategy, config)
    strategy.start(
        grid,
        ArrayRecord(federation.initial_state),
        num_rounds=federation.setting.rounds,
        train_config=ConfigRecord({"seed": scenario.seed}),
        evaluate_fn=evaluate,
    )


def _reply(
    message: Message, client: int, setting: Setting, attack: Attack, folder: Path
) -> Message:
    seed, round = (cast(int, message.content["config"][key]) for key in ("seed", "server-round"))
    federation = _federation(setting, folder, seed)
    state = message.content.array_records["arrays"].to_torch_state_dict()
    clients = RoundClients(federation, round, state, instructions={})
    if client < setting.attackers:
        # Nodes can't talk to each other here, so each attacker redoes its accomplices' work.
        attackers = [other for other in federation.cohort(round) if other < setting.attackers]
        update, _ = Attackers(clients, attackers, memory={}).reply(attack)[attackers.index(client)]
    else:
        update = clients.train(client)
    content = RecordDict(
        {
            "arrays": ArrayRecord(dict(update.state)),
            "metrics": MetricRecord({"num-examples": update.num_examples}),
        }
    )
    batches = [federation.examples(client)]
    return fedsafe_flower.reply_with_evidence(content, message, federation.model, batches)


@lru_cache(maxsize=1)
def _federation(setting: Setting, folder: Path, seed: int) -> Federation:
    return Federation(setting, load_task(setting.source, folder), seed, folder)
