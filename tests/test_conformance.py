"""Every built-in defense passes the public checks, and each check catches its kind of fault."""

import random
from contextlib import nullcontext

import pytest
import torch
from pydantic import PrivateAttr

from fedsafe_plugins import FedSafeError, Needs, Plugin, Score, SkipRound, hookimpl
from fedsafe_plugins.loading.entry_points import installed_names
from fedsafe_plugins.testing import check_defense, parametrize_with_checks
from fedsafe_plugins.testing.trial import classifier_clients

# They read LoRA adapters, and are checked in llm/test_lora_conformance.py.
FOR_LORA = {"live-probe", "safe-fedllm"}
UNRELATED = 3 * torch.randn(30, 6, generator=torch.Generator().manual_seed(0))


def server_training(state):
    return classifier_clients().train("0", state, {}).state


@parametrize_with_checks(
    [
        *(
            name
            for name in installed_names()
            if name not in {*FOR_LORA, "backdoor-indicator", "fltrust", "validation-gate"}
        ),
        {"name": "validation-gate", "evaluate": lambda state: state["0.bias"].float().norm() + 1},
        {"name": "fltrust", "train": server_training},
        {"name": "backdoor-indicator", "inputs": UNRELATED, "steps": 3, "learning_rate": 0.1},
        {"name": "fedrace", "rule": "paper"},
    ]
)
def test_built_in(check):
    check()


class Scorer(Plugin):
    @hookimpl
    def score_clients(self, round, changes, memory):
        values = self.values(round, changes, memory)
        return {id_: Score(1, value=float(x)) for id_, x in zip(changes.ids, values, strict=True)}


class ZeroesAnUpdate(Scorer):
    def values(self, round, changes, memory):
        norms = changes.norms
        changes.updates[0].state["0.bias"].zero_()
        return norms


class SortsSharedNorms(Scorer):
    def values(self, round, changes, memory):
        return changes.norms.copy_(changes.norms.sort().values)


class DrawsUnseeded(Scorer):
    def values(self, round, changes, memory):
        return [random.random() for _ in changes.ids]


class ReadsTheFirstTensor(Scorer):
    def values(self, round, changes, memory):
        return [next(iter(update.state.values())).sum() for update in changes.updates]


class RemembersOnItself(Scorer):
    _rounds: int = PrivateAttr()

    @hookimpl
    def start_run(self):
        self._rounds = 0

    def values(self, round, changes, memory):
        self._rounds += 1
        return [self._rounds] * len(changes)


class GoesThroughNumpy(Scorer):
    def values(self, round, changes, memory):
        return [update.state["0.bias"].numpy().sum() for update in changes.updates]


class DividesBySpread(Scorer):
    def values(self, round, changes, memory):
        return changes.norms / (changes.norms.std() + 1)


class DividesByNorms(Scorer):
    def values(self, round, changes, memory):
        return changes.gram[0] / changes.norms


class RemembersByPosition(Scorer):
    def values(self, round, changes, memory):
        memory.run["total"] = memory.run.get("total", 0) + changes.norms
        return memory.run["total"]


class TrustsEvidence(Scorer):
    @hookimpl
    def instruct_clients(self):
        return {}

    @staticmethod
    @hookimpl
    def record_training():
        return nullcontext({"loss": torch.ones(1)})

    def values(self, round, changes, memory):
        return [update.evidence["loss"] for update in changes.updates]


class BlamesAllForOneOutlier(Plugin):
    @hookimpl
    def score_clients(self, changes):
        usual = (changes.norms / changes.norms.mean() - 1).abs() < 0.9
        return {id_: Score(float(ok), "odd") for id_, ok in zip(changes.ids, usual, strict=True)}


class PromisesTooMuch(Scorer):
    @property
    def needs(self):
        return Needs(clients=5, fewest=1)

    def values(self, round, changes, memory):
        return changes.norms / (changes.norms.topk(5).values[-1] + 1)


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize(
    ("faulty", "check"),
    [
        (ZeroesAnUpdate, "inputs_untouched"),
        (SortsSharedNorms, "inputs_untouched"),
        (DrawsUnseeded, "repeatable"),
        (ReadsTheFirstTensor, "order_irrelevant"),
        (RemembersOnItself, "state_survives_saving"),
        (GoesThroughNumpy, "odd_dtypes"),
        (DividesBySpread, "one_client"),
        (DividesByNorms, "unchanged_clients"),
        (RemembersByPosition, "clients_come_and_go"),
        (TrustsEvidence, "bad_evidence"),
        (BlamesAllForOneOutlier, "one_hostile_reply"),
        (PromisesTooMuch, "replies_drop_out"),
        (RemembersOnItself, "survives_interrupts"),
        (DrawsUnseeded, "random_state_untouched"),
    ],
)
def test_each_check_catches_its_fault(faulty, check, monkeypatch):
    # As if it were installed, which client-side hooks need.
    monkeypatch.setattr("fedsafe_plugins.hosting.client.load_plugin", lambda name: faulty)
    with pytest.raises(AssertionError, match=f"{check}: "):
        check_defense(faulty())


def test_a_defense_that_skips_every_round_does_not_pass():
    class AlwaysSkips(Plugin):
        @hookimpl
        def score_clients(self):
            raise SkipRound("never sure")

    with pytest.raises(FedSafeError, match="rounds were skipped"):
        check_defense(AlwaysSkips())
