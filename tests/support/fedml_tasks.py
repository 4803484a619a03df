"""What the clients of a FedML test do. It lives here so that MPI ranks can import it too."""

import copy
import math
from collections import Counter, OrderedDict
from dataclasses import dataclass

import torch
from fedml.core import ClientTrainer
from fedml.ml.aggregator.default_aggregator import DefaultServerAggregator
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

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
