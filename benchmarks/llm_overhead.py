"""What Safe-FedLLM adds to a round: time, peak memory and bytes sent, at each level.

    python benchmarks/llm_overhead.py --model NAME --examples FILE

A round is one client's local training and the guard's work on its update. The levels take turns
on the same batches, so that a change in the machine's speed falls on all alike. Small additions
drown in training's own variation, so the time inside our code is also clocked directly. Peak
memory is that of a fresh process for each level.
"""

import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any

import click
import peft
import torch
from torch.nn.utils.rnn import pad_sequence

from fedsafe_plugins import ClientUpdate, Guard, Training, pack, record_evidence, unpack
from fedsafe_plugins.defenses.safe_fedllm import LoraProbe, SafeFedLLM
from fedsafe_plugins.models.llm.examples import read_examples
from fedsafe_plugins.models.llm.model import load_model
from fedsafe_plugins.models.llm.training import adapter_state, add_lora, load_adapter_state

LEVELS = ("none", "client", "step", "shadow")


class Client:
    """An ordinary PEFT training loop, and the rounds that it takes part in."""

    def __init__(self, model: str, examples: str, steps: int, batch_size: int, **load: Any) -> None:
        self.model = add_lora(load_model(model, **load), peft.LoraConfig(lora_alpha=16), seed=0)
        self.start = adapter_state(self.model)
        chosen = read_examples(examples)[: steps * batch_size]
        rows = [torch.tensor(self.model.tokenize(e.instruction, e.response)) for e in chosen]
        self.batches = [
            pad_sequence(rows[i : i + batch_size], True, -100).to(self.model.device)
            for i in range(0, len(rows), batch_size)
        ]
        # The cost of a probe doesn't depend on what it has learnt.
        changes = [{k: torch.randn_like(v) for k, v in self.start.items()} for _ in range(2)]
        self.probe = LoraProbe.fit(self.start, changes, [0, 1])

    def guard(self, level: str) -> Guard:
        defenses = [] if level == "none" else [SafeFedLLM(probe=self.probe, level=level)]  # type: ignore[arg-type]
        guard = Guard.from_config(defenses)
        guard.instructions(self.start)  # set-up is not part of a round
        return guard

    def run_round(self, guard: Guard) -> dict[str, float]:
        """Return its seconds, our time as a share of the training's, and the evidence's bytes."""
        load_adapter_state(self.model, self.start)
        network, sent = self.model.network.train(), b""
        optimizer = torch.optim.AdamW([p for p in network.parameters() if p.requires_grad], 1e-3)
        began, training = self._now(), 0.0
        with ExitStack() as stack:
            if guard.defenses:
                instructions = unpack(pack(guard.instructions(self.start)))
                evidence = stack.enter_context(record_evidence(instructions, Training(network)))
            # An optimiser's own hooks run before the global one through which steps are recorded.
            stepped: list[float] = []
            stack.enter_context(
                optimizer.register_step_post_hook(lambda *_: stepped.append(self._now()))
            )
            for batch in self.batches:
                step_began = self._now()
                optimizer.zero_grad()
                network(input_ids=batch.clamp(min=0), labels=batch, use_cache=False).loss.backward()
                optimizer.step()
                training += stepped[-1] - step_began
        copying = self._now()
        state = adapter_state(self.model)
        training += self._now() - copying
        if guard.defenses:
            sent = pack(evidence) if evidence else b""
            update = ClientUpdate("0", state, 1, unpack(sent) if sent else {})
            _ = guard.run_round(self.start, [update]).state
        seconds = self._now() - began
        return {"seconds": seconds, "added": seconds / training - 1, "bytes": len(sent)}

    def _now(self) -> float:
        if self.model.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


def peak_bytes(level: str, options: dict[str, Any]) -> int:
    """Run one round in this process, and return the most memory that it ever held."""
    client = Client(**options)
    client.run_round(client.guard(level))
    if client.model.device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", required=True, help="A hub name or a folder.")
@click.option("--examples", required=True, help="JSON Lines, JSON or CSV.")
@click.option("--template", default="auto")
@click.option("--device")
@click.option("--steps", default=10)
@click.option("--batch-size", default=4)
@click.option("--repeats", default=3)
def main(repeats: int, **options: Any) -> None:
    peaks = {}
    # First, as a child's peak starts from its parent's on Linux.
    for level in LEVELS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peaks[level] = pool.submit(peak_bytes, level, options).result()

    client = Client(**options)
    guards = {level: client.guard(level) for level in LEVELS}
    client.run_round(guards["none"])  # warm up
    turns = [{level: client.run_round(guards[level]) for level in LEVELS} for _ in range(repeats)]

    print(f"{torch.get_num_threads()} threads; an update is {len(pack(client.start)):,} bytes\n")
    print("| Level | Round, s (range) | Time added | Peak memory, MB | Evidence, bytes |")
    print("| --- | --- | --- | --- | --- |")
    for level in LEVELS:
        seconds = [turn[level]["seconds"] for turn in turns]
        added = statistics.median(turn[level]["added"] for turn in turns)
        print(
            f"| {level} | {statistics.median(seconds):.2f} ({min(seconds):.2f} to "
            f"{max(seconds):.2f}) | {added:.2%} | {peaks[level] / 1e6:,.0f} "
            f"({peaks[level] / peaks['none']:.2f}x) | {turns[0][level]['bytes']:,} |"
        )


if __name__ == "__main__":
    main()
