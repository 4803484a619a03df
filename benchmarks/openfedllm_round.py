"""Time OpenFedLLM's `global_aggregate`, plain and guarded, on a LoRA of 3.4 million values.

    PYTHONPATH=$OPENFEDLLM_DIR python benchmarks/openfedllm_round.py

Run it in OpenFedLLM's environment. Contenders take turns, so that all meet the same machine.
"""

import argparse
import logging
import math
import time
from contextlib import nullcontext
from copy import deepcopy
from types import SimpleNamespace

import federated_learning as toolkit
import torch
from rule_speed.rounds import Round, make_round

from fedsafe_openfedllm import install

# With the fewest replies that each needs.
CONFIGS = {"plain": (None, 1), "screening": ([], 1), "median": ("median", 3), "krum": ("krum", 5)}
TURNS = 3
ROUNDS_A_TURN = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, nargs="+", default=[2, 5, 10, 20])
    parser.add_argument(
        "--algorithms", nargs="+", default=["fedavg", "fedavgm", "fedadam", "scaffold"]
    )
    options = parser.parse_args()
    logging.getLogger("fedsafe").setLevel(logging.ERROR)
    toolkit.get_fed_local_sft_trainer = _no_trainer
    print(f"| fed_alg | clients | {' | '.join(f'{name}, ms' for name in CONFIGS)} |")
    print("| --- " * (2 + len(CONFIGS)) + "|")
    for algorithm in options.algorithms:
        for clients in options.clients:
            round = make_round("lora", clients, torch.float32)
            best = {name: math.inf for name, (_, fewest) in CONFIGS.items() if clients >= fewest}
            for name in list(best) * TURNS:
                best[name] = min(best[name], _best_ms(CONFIGS[name][0], algorithm, round))
            cells = (f"{best[name]:.1f}" if name in best else "-" for name in CONFIGS)
            print(f"| {algorithm} | {clients} | {' | '.join(cells)} |", flush=True)


def _no_trainer(fed_args: object, model: object, global_dict: object) -> SimpleNamespace:
    """All that the server's side learns from a trainer."""
    settings = SimpleNamespace(max_steps=10, learning_rate=5e-5, save_strategy="no")
    return SimpleNamespace(args=settings, train=None)


def _best_ms(config: str | list[str] | None, algorithm: str, round: Round) -> float:
    n = len(round.states)
    args = SimpleNamespace(fed_alg=algorithm, num_clients=n, sample_clients=n)
    vars(args).update(fedopt_tau=1e-3, fedopt_eta=1e-3, fedopt_beta1=0.9, fedopt_beta2=0.99)
    times = []
    with nullcontext() if config is None else install(config):
        state = deepcopy(round.start)
        moments = toolkit.get_proxy_dict(args, state)
        shared, _, deltas = toolkit.get_auxiliary_dict(args, state)
        toolkit.get_fed_local_sft_trainer(args, None, state)
        for index in range(ROUNDS_A_TURN):
            replies = round.states, [100] * n, list(range(n))
            started = time.perf_counter()
            state, shared = toolkit.global_aggregate(
                args, state, *replies, index, *moments, auxiliary_info=(shared, deltas)
            )
            times.append(time.perf_counter() - started)
    return 1000 * min(times)


if __name__ == "__main__":
    main()
