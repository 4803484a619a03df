"""The model, the data and local training."""

from functools import cache

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

TEST_EXAMPLES = 360


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


@cache
def digits() -> TensorDataset:
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return TensorDataset(torch.tensor(images / 16).float()[order], torch.tensor(labels)[order])


def partition(index: int, count: int) -> DataLoader:
    rows = range(TEST_EXAMPLES + index, len(digits()), count)
    return DataLoader(Subset(digits(), rows), batch_size=16, shuffle=True)


def train(model: nn.Module, loader: DataLoader, epochs: int = 4) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for _ in range(epochs):
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()


def accuracy(model: nn.Module) -> float:
    images, labels = digits()[:TEST_EXAMPLES]
    return float((model(images).argmax(dim=1) == labels).float().mean())
