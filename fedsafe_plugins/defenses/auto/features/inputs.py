"""Whether a layer is made to react to a pattern in its inputs that the other clients don't show.

A layer's gradient is a sum of (error x input). So a trigger, which is the same in every poisoned
example, shows as a few large columns, or as one strong direction.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedsafe_hooks import State
from fedsafe_plugins.defenses.auto.measurements import Measurements

_MEASURES = ("peak", "columns", "rows", "strength", "novelty", "shared")
FEATURES = [f"{layer}_{name}" for layer in ("first", "largest") for name in _MEASURES]
# Of a larger matrix, only every few rows or columns are read.
MOST_VALUES, SHORTEST_SIDE = 1 << 14, 8


def measure(round: Measurements) -> dict[str, Tensor]:
    layout = round.changes.layout
    sizes = {key: size for key, size in zip(layout.keys, layout.sizes, strict=True) if size}
    matrices = [key for key in sizes if layout.global_state[key].dim() > 1]
    if not (matrices and round.has_majority):
        return {}
    chosen = matrices[0], max(matrices, key=sizes.__getitem__)
    measured = {key: _measure_matrix(round, _read(round, key)) for key in dict.fromkeys(chosen)}
    return dict(zip(FEATURES, [x for key in chosen for x in measured[key]], strict=True))


def _measure_matrix(round: Measurements, changes: Tensor) -> list[Tensor]:
    """`changes` is [n, outputs, inputs], each of length 1."""
    squares = changes.square()
    columns, rows = squares.sum(dim=1), squares.sum(dim=2)
    usual_columns, usual_rows = round.usual(columns), round.usual(rows)
    mean = 1 / columns.shape[1]
    peak = ((columns + mean) / (usual_columns + mean)).amax(dim=1).log()

    # The strongest direction of what is the client's own, by three steps of power iteration.
    usual = normalize(round.peers.to(changes) @ changes.flatten(1), dim=0)
    own = (changes.flatten(1) - (changes.flatten(1) @ usual).outer(usual)).view_as(changes)
    pattern = own.norm(dim=2)[:, None].pow(4) @ own
    for _ in range(3):
        pattern = normalize(normalize(pattern, dim=2) @ own.mT @ own, dim=2)
    strength = (pattern @ own.mT).norm(dim=(1, 2))
    # [client, whose pattern]: how much each client's change reacts to it.
    reactions = (changes @ pattern[:, 0].T).norm(dim=1)
    novelty = ((reactions.diagonal() + 0.02) / (round.usual(reactions) + 0.02)).log()
    shared = ((pattern[:, 0] @ pattern[:, 0].T).abs().cpu() * round.others).amax(dim=1)
    return [
        peak,
        _excess(columns, usual_columns),
        _excess(rows, usual_rows),
        strength,
        novelty,
        shared,
    ]


def _excess(shares: Tensor, usual: Tensor) -> Tensor:
    """The length of what goes beyond twice the usual share."""
    return (shares - 2 * usual).relu().sum(dim=1).sqrt()


def _read(round: Measurements, key: str) -> Tensor:
    layout = round.changes.layout
    # Keras and Flax put the outputs last.
    transposed = round.head.transposed if round.head else "kernel" in key

    def matrix(state: State) -> Tensor:
        tensor = state[key].detach()
        return tensor.flatten(0, -2).T if transposed else tensor.flatten(1)

    shape = matrix(layout.global_state).shape
    short, long = sorted(shape)
    across = max(1, min(math.ceil(short * long / MOST_VALUES), short // SHORTEST_SIDE))
    along = math.ceil(short // across * long / MOST_VALUES)
    down, right = (across, along) if shape[0] <= shape[1] else (along, across)
    states = [layout.global_state, *(update.state for update in round.changes.updates)]
    sampled = torch.stack(
        [matrix(x)[::down, ::right].to(layout.device, layout.dtype) for x in states]
    )
    changes = sampled[1:] - sampled[0]
    return normalize(changes.flatten(1), eps=1e-30).view_as(changes)
