"""Time Flower's round with and without a guard, side by side.

    python benchmarks/flower_round.py [--clients 16 64] [--repeats 15]

The model is the size of Safe-FedLLM's LoRA adapter: 3.4 million float32 values in 128 tensors.
"""

import argparse
import logging
import statistics
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import SimpleNamespace

import torch

from fedsafe_plugins import State
from fedsafe_plugins.lab.offline import flower_offline

with flower_offline():
    from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
    from flwr.serverapp.strategy import FedAdam, FedAvg, Strategy

    from fedsafe_flower import defend

with suppress(ImportError):  # Newer releases stamp each message with the running task.
    from flwr.supercore.task_identity import TaskIdentity

    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1

logging.getLogger("flwr").setLevel(logging.ERROR)
logging.getLogger("fedsafe").setLevel(logging.WARNING)

LORA = {
    f"layers.{layer}.{name}.weight": shape
    for layer in range(32)
    for name, shape in {
        "q_proj.lora_A": (8, 4096),
        "q_proj.lora_B": (4096, 8),
        "v_proj.lora_A": (8, 4096),
        "v_proj.lora_B": (1024, 8),
    }.items()
}
MODELS = {
    "LoRA adapter": LORA,
    "4 large tensors": {f"layer{i}": (1024, 832) for i in range(4)},
    "small network": {"0.weight": (64, 64), "0.bias": (64,), "1.weight": (10, 64), "1.bias": (10,)},
}


def random_state(shapes: Mapping[str, Sequence[int]], seed: int) -> State:
    generator = torch.Generator().manual_seed(seed)
    return {key: 0.01 * torch.randn(shape, generator=generator) for key, shape in shapes.items()}


def to_record(state: State) -> ArrayRecord:
    return ArrayRecord.from_torch_state_dict(state)


def reply_to(message: Message, update: ArrayRecord) -> Message:
    # A shallow copy, as some strategies empty the records that they are given.
    arrays = ArrayRecord(dict(update))
    metrics = MetricRecord({"num-examples": 100, "train_loss": 1.0})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


def time_round(strategy: Strategy, start: ArrayRecord, updates: Sequence[ArrayRecord]) -> float:
    """Seconds for the server's part of one round: configuring it and aggregating its replies."""
    grid = SimpleNamespace(get_node_ids=lambda: range(1, len(updates) + 1))
    began = time.perf_counter()
    messages = strategy.configure_train(1, start, ConfigRecord(), grid)
    seconds = time.perf_counter() - began
    replies = [reply_to(message, updates[message.metadata.dst_node_id - 1]) for message in messages]
    began = time.perf_counter()
    strategy.aggregate_train(1, replies)
    return seconds + time.perf_counter() - began


def time_rounds(
    strategies: Mapping[str, Strategy],
    start: ArrayRecord,
    updates: Sequence[ArrayRecord],
    repeats: int,
) -> dict[str, float]:
    """Median milliseconds a round, after one to warm up, the strategies taking turns."""
    times: dict[str, list[float]] = {name: [] for name in strategies}
    for _ in range(repeats + 1):
        for name, strategy in strategies.items():
            times[name].append(1000 * time_round(strategy, start, updates))
    return {name: statistics.median(own[1:]) for name, own in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    print("| Model | Clients | Strategy | Unwrapped, ms | Screened, ms | Ratio |")
    print("| --- | --- | --- | --- | --- | --- |")
    for model, shapes in MODELS.items():
        start = to_record(random_state(shapes, 0))
        updates = [to_record(random_state(shapes, i + 1)) for i in range(max(options.clients))]
        for clients in options.clients:
            for kind in (FedAvg, FedAdam) if shapes is LORA else (FedAvg,):
                pair = {"plain": kind(), "screened": defend(kind(), [])}
                plain, ours = time_rounds(pair, start, updates[:clients], options.repeats).values()
                figures = f"{plain:.1f} | {ours:.1f} | {ours / plain:.2f}"
                print(f"| {model} | {clients} | {kind.__name__} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
