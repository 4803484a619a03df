"""Rounds built from a matrix of changes, for the tests of the rules."""

import numpy as np
import torch

from fedsafe_plugins import ClientUpdate, Guard


def draw(n, size=23, seed=0):
    """Changes with a shared direction and unequal lengths, which float32 holds exactly."""
    random = np.random.default_rng(seed)
    rows = random.normal(size=size) + random.normal(size=(n, size)) * random.uniform(1, 2, (n, 1))
    return np.round(rows * 2**16) / 2**16


def as_state(vector, dtype=torch.float32, device="cpu"):
    """Three tensors, or fewer for a short vector."""
    parts = torch.tensor(vector).to(device, dtype).tensor_split(min(3, len(vector)))
    return {f"t{i}": part for i, part in enumerate(parts)}


def play(config, rows, ids=None, counts=None, start=0.0, **placement):
    """Run one round from a constant model. Returns the change that it made, and the outcome."""
    rows = np.asarray(rows, dtype=float).reshape(len(rows), -1)
    ids = ids or [f"c{i:03}" for i in range(len(rows))]
    outcome = Guard.from_config(config).run_round(
        as_state(np.full(rows.shape[1], start), **placement),
        [
            ClientUpdate(id_, as_state(start + row, **placement), count)
            for id_, row, count in zip(ids, rows, counts or [10] * len(rows), strict=True)
        ],
    )
    return torch.cat(list(outcome.state.values())).double().cpu().numpy() - start, outcome


def weights(outcome):
    return [verdict.weight for verdict in outcome.verdicts.values()]


def rule(name, **options):
    return [{"name": name, **options}]


def step_up(state):
    """A server-side training step for FLTrust."""
    return {key: tensor + 1 for key, tensor in state.items()}
