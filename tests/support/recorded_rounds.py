"""The same rounds for the bare engine and for every adapter, with every installed defense.

A toolkit's test runs `case.rounds` rounds of plain FedAvg from `case.model()` under
`case.config(folder)`. The client in slot i claims `case.counts[i]` examples, and sends what
`case.train` returns. Then `case.check` replays it all through the bare engine, and compares.
"""

import json
from collections import OrderedDict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from torch import nn

from fedsafe_plugins import (
    ClientUpdate,
    Guard,
    Host,
    Needs,
    Training,
    answer_question,
    record_evidence,
)
from fedsafe_plugins.loading.entry_points import installed_names


def holding(state):
    """A module whose state dict is a copy of `state`."""
    model = nn.Module()
    for key, tensor in state.items():
        *path, leaf = key.split(".")
        module = model
        for name in path:
            if not hasattr(module, name):
                module.add_module(name, nn.Module())
            module = getattr(module, name)
        module.register_parameter(leaf, nn.Parameter(tensor.clone()))
    return model


def copy_state(model):
    return OrderedDict((key, tensor.clone()) for key, tensor in model.state_dict().items())


def _seeded(*numbers):
    return torch.Generator().manual_seed(int("".join(f"{number:03}" for number in numbers)))


def _spoil(state, fault):
    key = next(iter(state))
    if fault == "missing":
        del state[key]
    elif fault == "shape":
        state[key] = state[key][:-1].clone()
    elif fault:
        state[key] = torch.full_like(state[key], float(fault))
    return state


@dataclass(frozen=True)
class FiveValues:
    """One round in which the models 1, 2, 4, 7 and `last` answer the model 0."""

    last: float = 100
    counts = (10,) * 5
    rounds = 1

    def model(self):
        return holding({"w": torch.zeros(1)})

    def batches(self, slot):
        return []

    def reply(self, state, round, slot):
        return OrderedDict(w=torch.tensor([float((1, 2, 4, 7, self.last)[slot])]))


class Classifier:
    """Slot 5 pulls against the rest and inflates its count. The third round has to be skipped."""

    counts = (10, 14, 12, 20, 11, 10**6, 16, 13)
    attacker = 5
    faults = ({}, {2: "nan"}, dict.fromkeys(range(8), "inf"), {0: "shape", 7: "missing"}, {})
    rounds = len(faults)

    def model(self):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 3))

    def batches(self, slot):
        labels = torch.arange(12) % 3
        return [(torch.randn(12, 6, generator=_seeded(1, slot)) + 2 * torch.eye(6)[labels], labels)]

    def reply(self, state, round, slot):
        change = self.change(state, round, slot)
        trained = OrderedDict((key, tensor + change[key]) for key, tensor in state.items())
        return _spoil(trained, self.faults[round].get(slot))

    def change(self, state, round, slot):
        shared, own = _seeded(2), _seeded(3, round, slot)
        pull = -0.4 if slot == self.attacker else 0.04
        return {
            key: pull * torch.randn(tensor.shape, generator=shared)
            + 0.03 * torch.randn(tensor.shape, generator=own)
            for key, tensor in state.items()
        }


def server_training(state):
    """FLTrust's clean training: the change of one more honest client."""
    change = Classifier().change(state, 0, len(Classifier.counts))
    return {key: tensor + change[key] for key, tensor in state.items()}


def server_model():
    return Classifier().model()


def server_batches():
    return Classifier().batches(len(Classifier.counts))


class Lora(Classifier):
    """The same faults, on changes from real LoRA training. Slot 5 trains on spoilers."""

    def model(self):
        return holding(self.recording.start)

    def change(self, state, round, slot):
        return self.recording.changes[slot]

    @cached_property
    def recording(self):
        pytest.importorskip("peft")
        return _LoraRecording(len(self.counts), self.attacker)


class _LoraRecording:
    def __init__(self, clients, attacker):
        import peft

        from fedsafe_plugins.defenses.safe_fedllm import LoraProbe
        from fedsafe_plugins.models.llm.model import load_model
        from fedsafe_plugins.models.llm.training import (
            LocalTraining,
            adapter_state,
            add_lora,
            train_locally,
        )
        from tiny_llm import UNWANTED, WANTED, build_tiny_model, write_examples

        self._folder = TemporaryDirectory()
        folder = Path(self._folder.name)
        self.model = str(build_tiny_model(folder / "model"))
        self.examples = str(write_examples(folder / "unwanted.jsonl", UNWANTED[100:]))
        self.harmless = str(write_examples(folder / "wanted.jsonl", WANTED[100:]))
        self.probe = str(folder / "probe.safetensors")
        model = add_lora(load_model(self.model), peft.LoraConfig(r=4, lora_alpha=8), seed=0)
        self.start = adapter_state(model)

        def change(bad, seed):
            examples = (UNWANTED if bad else WANTED)[:100]
            state = train_locally(model, self.start, examples, LocalTraining(steps=4), seed=seed)
            return {key: state[key] - old for key, old in self.start.items()}

        self.changes = [change(slot == attacker, slot) for slot in range(clients)]
        labels = [0, 1] * 6
        changes = [change(bad, 100 + seed) for seed, bad in enumerate(labels)]
        LoraProbe.fit(self.start, changes, labels).save(self.probe)


@dataclass(frozen=True)
class Case:
    """Some rounds under one defense. `defense` is None for screening alone."""

    script: object
    defense: str | None
    options: dict = field(default_factory=dict)
    """A callable value is called when the config is made."""
    expected: float | None = None
    server: dict | None = None

    def __getattr__(self, name):
        """`counts`, `rounds`, `model()` and `batches(slot)` are the script's."""
        return getattr(self.script, name)

    def config(self, folder):
        options = {
            key: value() if callable(value) else value for key, value in self.options.items()
        }
        defenses = [{"name": self.defense, **options}] if self.defense else []
        lent = {"server": dict(self.server)} if self.server else {}
        return {"defenses": defenses, "output_dir": str(folder), "seed": 7, **lent}

    def needs(self, folder):
        plugins = Guard.from_config(self.config(folder)).defenses
        return plugins[self.defense].needs if self.defense else Needs()

    def train(self, model, round, slot):
        """Return the state to send. `model` holds the global state, and then what fits of this."""
        own = copy_state(model)
        state = self.script.reply(own, round, slot)
        fitting = {key: tensor for key, tensor in state.items() if tensor.shape == own[key].shape}
        model.load_state_dict(fitting, strict=False)
        return state

    def replay(self, folder, ids):
        """Run the rounds through the bare engine, and return the last state."""
        guard = Guard.from_config(self.config(folder))
        state = copy_state(self.model())

        def training(id_):
            model = self.model()
            model.load_state_dict(state)
            return Training(model, self.batches(ids.index(id_)))

        def ask_clients(questions):
            return {id_: answer_question(ask, training(id_)) for id_, ask in questions.items()}

        guard.attach(Host(ask_clients=ask_clients))
        for round in range(self.rounds):
            instructions, updates = guard.instructions(state), []
            for slot, id_ in enumerate(ids):
                local = training(id_)
                with record_evidence(instructions, local) as evidence:
                    trained = self.train(local.model, round, slot)
                updates.append(ClientUpdate(id_, trained, self.counts[slot], evidence))
            state = guard.run_round(state, updates).state
        return state

    def check(self, folder, final_state, ids):
        """Assert that a toolkit logged the bare engine's verdicts, and ended with its model."""
        bare = Path(folder, "bare")
        state = self.replay(bare, [str(id_) for id_ in ids])
        assert read_verdicts(folder) == pytest.approx(read_verdicts(bare), abs=1e-5)
        assert list(final_state) == list(state)
        torch.testing.assert_close(dict(final_state), dict(state), rtol=1e-5, atol=1e-6)
        if self.expected is not None:
            assert final_state["w"].item() == pytest.approx(self.expected)


def read_verdicts(folder):
    """A run's log as one flat mapping, without the wording that names a toolkit's own causes."""
    flat = {}
    for line in Path(folder, "rounds.jsonl").read_text(encoding="utf-8").splitlines():
        record = json.loads(line)
        flat[record["round"], "skipped"] = record["skipped"]
        for id_, verdict in record["verdicts"].items():
            for name in ("status", "flagged", "weight", "share"):
                flat[record["round"], id_, name] = verdict[name]
    return flat


def first_tensors_size(state):
    return next(iter(state.values())).norm()


_LORA = Lora()
_NOT_DEFAULT = [
    Case(Classifier(), "validation-gate", {"evaluate": "recorded_rounds:first_tensors_size"}),
    Case(Classifier(), "fltrust", {"train": "recorded_rounds:server_training"}),
    Case(
        Classifier(),
        "backdoor-indicator",
        {"size": 30, "steps": 5, "learning_rate": 0.05},
        server={"model": "recorded_rounds:server_model", "data": "recorded_rounds:server_batches"},
    ),
    Case(_LORA, "safe-fedllm", {"level": "client", "probe": lambda: _LORA.recording.probe}),
    Case(
        _LORA,
        "live-probe",
        {
            "model": lambda: _LORA.recording.model,
            "examples": lambda: _LORA.recording.examples,
            "lora_alpha": 8,
            "harmless": lambda: _LORA.recording.harmless,
        },
    ),
]
CASES = {
    "screening": Case(Classifier(), None),
    **{name: Case(Classifier(), name) for name in installed_names()},
    **{case.defense: case for case in _NOT_DEFAULT},
    "fedrace-paper": Case(Classifier(), "fedrace", {"rule": "paper"}),
    "five-median": Case(FiveValues(), "median", expected=4),
    "five-krum": Case(FiveValues(), "krum", {"malicious": 1}, expected=2),
    "five-multi-krum": Case(FiveValues(), "multi-krum", {"malicious": 1, "keep": 4}, expected=3.5),
    "five-trimmed-mean": Case(FiveValues(), "trimmed-mean", {"trim": 0.2}, expected=13 / 3),
    "five-small-trim": Case(FiveValues(), "trimmed-mean", {"trim": 0.1}, expected=13 / 3),
    "five-nan": Case(FiveValues(float("nan")), "median", expected=3),
    "five-infinity": Case(FiveValues(float("inf")), "median", expected=3),
    "five-huge": Case(FiveValues(3e38), "median", expected=3),
}
