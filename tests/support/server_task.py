"""A small classifier with its data, for the `server` setting to name."""

import torch
from torch import nn

LABELS = torch.arange(60) % 3
INPUTS = (
    2 * torch.eye(4)[LABELS] + torch.randn(60, 4, generator=torch.Generator().manual_seed(0)) / 2
)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            parts = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3)
        self.layers = nn.Sequential(*parts)

    def forward(self, x):
        return self.layers(x)


def clean_batches():
    yield from zip(INPUTS.split(20), LABELS.split(20), strict=True)


def trained(state, labels, steps=5):
    model = Net()
    model.load_state_dict(state)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(INPUTS), labels).backward()
        optimizer.step()
    return model.state_dict()
