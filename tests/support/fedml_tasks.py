"""What the clients of a FedML test do. It lives here so that MPI ranks can import it too."""

import copy
import math
from collections import Counter, OrderedDict
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from fedml.core import ClientTrainer
from fedml.ml.aggregator.default_aggregator import DefaultServerAggregator
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fedsafe_fedml.wire import encode
from fedsafe_plugins import Plugin, Score, hookimpl
from recorded_rounds import Case

IMAGES, LABELS = map(torch.tensor, load_digits(return_X_y=True))
IMAGES = IMAGES.float() / 16


@dataclass(frozen=True)
class Digits:
    """Real training by FedML's own trainer. Poisoned clients flip their labels."""

    counts: tuple = (100, 120, 140, 160, 180)
    poisoned: tuple = ()
    rounds: int = 3
    shuffle: bool = False
    batch_norm: bool = False
    trainer = None

    def model(self):
        torch.manual_seed(0)
        norm = nn.BatchNorm1d(32) if self.batch_norm else nn.Identity()
        return nn.Sequential(nn.Linear(64, 32), norm, nn.ReLU(), nn.Linear(32, 10))

    def batches(self, slot):
        shard = torch.arange(slot, 1500, len(self.counts))[: self.counts[slot] or 20]
        labels = 9 - LABELS[shard] if slot in self.poisoned else LABELS[shard]
        return DataLoader(TensorDataset(IMAGES[shard], labels), 20, shuffle=self.shuffle)

    def accuracy(self, state):
        model = self.model().eval()
        model.load_state_dict(state)
        return float((model(IMAGES[1500:]).argmax(dim=1) == LABELS[1500:]).float().mean())


class ScriptedTrainer(ClientTrainer):
    """Sends whatever `task.train` returns, even what no model could hold."""

    def __init__(self, model, args, task, batches):
        super().__init__(model, args)
        self.task = task
        self.slots = {id(data): slot for slot, data in batches.items()}
        self.rounds = Counter()
        self.unsent = []

    def get_model_params(self):
        return self.unsent.pop() if self.unsent else self.model.state_dict()

    def set_model_params(self, state):
        self.model.load_state_dict(state)

    def train(self, batches, device, args):
        slot = self.slots[id(batches)]
        self.unsent = [copy.deepcopy(self.task.train(self.model, self.rounds[slot], slot))]
        self.rounds[slot] += 1

    def test(self, batches, device, args):
        return {"test_correct": 1, "test_loss": 0, "test_total": 1}


@dataclass(frozen=True)
class OneValue:
    """Client i sends the one-value model `values[round][i]`; anything but a number, as it is."""

    values: tuple = ((1, 2, 4, 7, 100),)
    counts: tuple = (10,) * 5
    # FedML's MPI clients never end a run of one round.
    rounds: int = 2
    trainer = ScriptedTrainer

    def model(self):
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        return model

    def batches(self, slot):
        return [(torch.ones(1, 1), torch.zeros(1))]

    def train(self, model, round, slot):
        value = self.values[min(round, len(self.values) - 1)][slot]
        if not isinstance(value, int | float):
            return value
        return OrderedDict(weight=torch.full((1, 1), float(value)))


class Recorded:
    """A case of the recorded rounds, without what takes long to build again on every rank."""

    trainer = ScriptedTrainer

    def __init__(self, case):
        self.script, self.counts, self.rounds = copy.copy(case.script), case.counts, case.rounds
        if made := getattr(case.script, "recording", None):
            self.script.recording = SimpleNamespace(start=made.start, changes=made.changes)
        self.model, self.batches = self.script.model, self.script.batches

    def train(self, model, round, slot):
        return Case(self.script, None).train(model, round, slot)


NOBODY = (math.nan,) * 5


class Aggregator(DefaultServerAggregator):
    """Only holds the model: FedML's own evaluation fails in MPI FedOpt and FedProx."""

    def test(self, *arguments):
        return None

    def test_all(self, *arguments):
        return True


class Largest(Aggregator):
    """A user's own rule."""

    def aggregate(self, pairs):
        return max((state for _, state in pairs), key=lambda state: state["weight"])


class Doubling(Aggregator):
    """A user's own server step."""

    def on_after_aggregation(self, state):
        return OrderedDict((key, 2 * value) for key, value in state.items())


class Stale(Aggregator):
    """Reads its parameters from a checkpoint that is never brought up to date."""

    def __init__(self, model, args):
        super().__init__(model, args)
        self.checkpoint = copy.deepcopy(model.state_dict())

    def get_model_params(self):
        return self.checkpoint


@dataclass(frozen=True)
class Garbling:
    """Stands in for `wire.encode`: rank 1 sends `text` as its evidence."""

    text: object

    def __call__(self, values):
        from mpi4py import MPI

        return self.text if MPI.COMM_WORLD.rank == 1 else encode(values)


class Witness(Plugin):
    """Notes the names of each client's evidence as its reason."""

    @hookimpl
    def score_clients(self, changes):
        return {u.client_id: Score(1, " ".join(sorted(u.evidence))) for u in changes.updates}
