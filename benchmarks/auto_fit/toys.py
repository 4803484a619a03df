"""Runs of random vectors, such as people try a defense on before they trust it with a model."""

from random import Random
from typing import Any

import torch

from fedsafe_hooks import Layout

MODELS = [
    {"w": (1,)},
    {"w": (3,)},
    {"w": (8,)},
    {"w": (200,)},
    {"w": (40, 30)},
    {"weight": (10, 16), "bias": (10,)},
    {"a.weight": (12, 5), "a.bias": (12,), "b.weight": (4, 12), "b.bias": (4,)},
    {"a.weight": (32, 64), "a.bias": (32,), "b.weight": (10, 32), "b.bias": (10,)},
    {"q.lora_A.weight": (4, 32), "q.lora_B.weight": (32, 4)},
]


def toy_run(seed: int) -> dict[str, Any]:
    """Each change is a shared direction, the client's own and noise. Attackers reverse theirs."""
    random = Random(f"toy {seed}")
    torch.manual_seed(seed)
    state = {key: torch.randn(shape) for key, shape in random.choice(MODELS).items()}
    layout, n = Layout(state), random.choice([2, 3, 3, 4, 5, 6, 8, 12, 20])
    ids, shared, own = (
        list(map(str, range(n))),
        torch.randn(layout.size),
        torch.randn(n, layout.size),
    )
    common, personal = random.choice([0, 1, 1, 2, 5, 20, 1000]), random.choice([0, 0.5, 1])
    rate, drift = random.choice([0.1, 0.01, 0.001]) / (1 + common), random.choice([0, 0, 0.3, 1])
    # Without a clear shared direction, a reversed change is like any other.
    attackers = max(1, int(n * random.uniform(0.1, 0.35))) * (common * layout.size**0.5 > 4)
    sizes = (random.choice([0, 0, 0.3, 1]) * torch.randn(n, 1)).exp()
    start, factor = random.choice([1, 4] if n > 2 else [4]), random.choice([0.5, 1, 1, 3, 10])
    attacks, moves, rounds = range(start, start + random.choice([1, 8])), random.random() < 0.7, []
    for number in range(1, 9):
        changes = rate * sizes * (common * shared + personal * own + torch.randn_like(own))
        bad = attackers * (number in attacks)
        changes[:bad] *= -factor
        lengths = changes.norm(dim=1, keepdim=True)
        rounds.append(
            {
                "number": number,
                "state": state,
                "ids": ids,
                "counts": [1] * n,
                "lengths": lengths,
                "directions": changes / lengths,
                "evidence": [{}] * n,
                "excluded": ids[:bad],
                "poisoned": {id_: i < bad for i, id_ in enumerate(ids)},
            }
        )
        state = layout.apply(changes[bad:].mean(dim=0), state) if moves else state
        shared = (shared + drift * torch.randn(layout.size)) / (1 + drift**2) ** 0.5
    return {"data_set": "toys", "kind": "untargeted", "rounds": rounds}
