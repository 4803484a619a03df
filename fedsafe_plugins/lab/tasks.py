"""Classification tasks on frozen features, split unevenly among clients."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedsafe_hooks import FedSafeError

Examples = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Task:
    """Features and class indices, to train on and to test on."""

    train: Examples
    test: Examples

    @property
    def features(self) -> int:
        return self.train[0].shape[1]

    @property
    def classes(self) -> int:
        return int(self.train[1].max()) + 1

    def split(self, clients: int, alpha: float, seed: int) -> list[Tensor]:
        """Each client's indices, with every class dealt out in Dirichlet(alpha) proportions."""
        random = np.random.default_rng(seed)
        labels = self.train[1].numpy()
        owners = np.empty_like(labels)
        for label in range(self.classes):
            members = labels == label
            owners[members] = random.choice(
                clients, members.sum(), p=random.dirichlet([alpha] * clients)
            )
        return [torch.from_numpy(np.flatnonzero(owners == client)) for client in range(clients)]


def load_task(source: str | Path) -> Task:
    """`"digits"`, or an .npz file of `train_x`, `train_y`, `test_x` and `test_y`."""
    if source == "digits":
        from sklearn.datasets import load_digits

        pixels, labels = load_digits(return_X_y=True)
        x, y = torch.tensor(pixels / 8 - 1, dtype=torch.float32), torch.tensor(labels)
        held_out = torch.arange(len(y)) % 5 == 0
        return Task((x[~held_out], y[~held_out]), (x[held_out], y[held_out]))
    try:
        with np.load(source) as arrays:
            train, test = (
                (
                    torch.tensor(arrays[f"{part}_x"]).float(),
                    torch.tensor(arrays[f"{part}_y"]).long(),
                )
                for part in ("train", "test")
            )
    except (OSError, KeyError, ValueError) as error:
        raise FedSafeError(
            f"{source} must be an .npz file of train_x, train_y, test_x and test_y: {error}"
        ) from error
    return Task(train, test)
