"""Time a FedML server's round, plain and guarded, on a LoRA of 3.4 million values.

    python benchmarks/fedml_round.py

Run it in FedML's environment. A round is all that the server does from the first reply to the
next broadcast, with no transport and no evaluation. Contenders take turns.
"""

import argparse
import contextlib
import io
import logging
import math
import time
from collections import OrderedDict
from types import SimpleNamespace

import fedml
import torch
from fedml.core.distributed.communication.message import Message
from fedml.cross_silo.server.fedml_aggregator import FedMLAggregator
from fedml.cross_silo.server.fedml_server_manager import FedMLServerManager
from fedml.ml.aggregator.default_aggregator import DefaultServerAggregator
from fedml.simulation.mpi.fedavg.FedAVGAggregator import FedAVGAggregator
from fedml.simulation.mpi.fedavg.FedAvgServerManager import FedAVGServerManager
from rule_speed.rounds import Round, make_round

from fedsafe_fedml import install

# FedML's defense_type, and the guard's config.
CONTENDERS = {
    "plain": (None, None),
    "screening": (None, []),
    "FedML's median": ("wise_median", None),
    "median": (None, "median"),
    "FedML's Krum": ("krum", None),
    "Krum": (None, [{"name": "krum", "malicious": 1}]),
}
SERVERS = {
    "cross_silo": (FedMLServerManager, FedMLAggregator),
    "simulation": (FedAVGServerManager, FedAVGAggregator),
}
TURNS = 2
ROUNDS_A_TURN = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, nargs="+", default=[2, 6, 10, 20])
    options = parser.parse_args()
    logging.getLogger("fedsafe").setLevel(logging.ERROR)
    fedml.core.FedMLCommManager._init_manager = _no_transport
    print(f"| server | clients | {' | '.join(CONTENDERS)} |")
    print("| --- " * (2 + len(CONTENDERS)) + "|")
    for kind in SERVERS:
        for clients in options.clients:
            round = make_round("lora", clients, torch.float32)
            # FedML's Krum needs 5 replies, and neither of its defenses runs in an MPI simulation.
            names = list(CONTENDERS)[: None if clients >= 5 and kind == "cross_silo" else 2]
            best = dict.fromkeys(names, math.inf)
            for name in names * TURNS:
                with contextlib.redirect_stdout(io.StringIO()):
                    best[name] = min(best[name], _best_ms(kind, round, *CONTENDERS[name]))
            cells = (f"{best[name]:.1f}" if name in best else "-" for name in CONTENDERS)
            print(f"| {kind} | {clients} | {' | '.join(cells)} |", flush=True)


def _no_transport(manager: fedml.core.FedMLCommManager) -> None:
    manager.com_manager = SimpleNamespace(send_message=lambda message: None)


def _best_ms(kind: str, round: Round, defense: str | None, config: object) -> float:
    n = len(round.states)
    args = SimpleNamespace(
        training_type=kind,
        backend="MPI",
        federated_optimizer="FedAvg",
        dataset="none",
        comm_round=ROUNDS_A_TURN + 1,
        client_id_list=str(list(range(1, n + 1))),
        client_num_in_total=n,
        client_num_per_round=n,
        worker_num=n + (kind == "simulation"),
        enable_defense=defense is not None,
        defense_type=defense,
        byzantine_client_num=1,
    )
    fedml.core.mlops.pre_setup(args)
    model = torch.nn.ParameterList(tensor.clone() for tensor in round.start.values())
    manager_class, inbox_class = SERVERS[kind]
    holder = DefaultServerAggregator(model, args)
    inbox = inbox_class(None, None, 0, {}, {}, {}, n, "cpu", args, holder)
    inbox.test_on_server_for_all_clients = lambda round_idx: None
    times = []
    with contextlib.nullcontext() if config is None else install(config):
        manager = manager_class(args, inbox, None, 0, n + 1, "MPI")
        manager.register_message_receive_handlers()
        manager.client_id_list_in_this_round = manager.data_silo_index_list = range(1, n + 1)
        manager.send_init_msg()
        for _ in range(ROUNDS_A_TURN):
            replies = [Message(3, sender, 0) for sender in range(1, n + 1)]
            for reply, state in zip(replies, round.states, strict=True):
                weights = OrderedDict(zip(model.state_dict(), state.values(), strict=True))
                reply.add("model_params", weights)
                reply.add("num_samples", 100)
            started = time.perf_counter()
            for reply in replies:
                manager.receive_message(reply.get_type(), reply)
            times.append(time.perf_counter() - started)
    return 1000 * min(times)


if __name__ == "__main__":
    main()
