"""What is unusual without being a sign of harm. It is shown, and changes no weight."""

import torch
from torch import Tensor

from fedsafe_plugins.defenses.auto.features import NAMES
from fedsafe_plugins.defenses.auto.measurements import Measurements

# These decide only what the operator is shown, so they are round numbers and not fitted.
LARGE, UNLIKE, ECHO = 3.0, 0.4, 0.05


def oddities(round: Measurements) -> list[str]:
    """For each client, the first thing that is unusual about its update, or else ""."""
    ids, lengths = round.changes.ids, round.layers.lengths
    times = lengths / round.usual(lengths[:, None])
    agreement, deviation, _ = round.features[:, :, NAMES.index("median_agreement")].T
    copied = (round.same.sum(dim=1) > 1) & ~round.same.all(dim=1)

    def twin(i: int) -> str:
        return next(ids[j] for j in round.same[i].nonzero().flatten().tolist() if j != i)

    checks = [
        (round.idle, lambda i: "it has hardly changed the model"),
        (_echoes(round), lambda i: "it sent the model's last step back, as a free rider would"),
        (copied, lambda i: f"its update points the same way as that of client {twin(i)!r}"),
        (times > LARGE, lambda i: f"its update is {times[i]:.1f} times as large as is usual"),
        (
            deviation < -UNLIKE,
            lambda i: (
                f"its update is unlike the others: its cosine with them is {agreement[i]:.2f}, "
                f"where {agreement[i] - deviation[i]:.2f} is usual"
            ),
        ),
    ]
    found = torch.stack([holds for holds, _ in checks], dim=1).tolist()
    return [checks[row.index(True)][1](i) if any(row) else "" for i, row in enumerate(found)]


def _echoes(round: Measurements) -> Tensor:
    """[n]: whose change is exactly the last step, or that plus noise which fits no other change."""
    step, sketches = round.memory.run["step"], round.layers.sketches
    multiples = sketches @ step / step.square().sum()
    rests = sketches - multiples.outer(step)
    exact = rests.norm(dim=1) < 1e-3 * step.norm()
    directions = torch.nn.functional.normalize(rests)
    # Honest clients have the task in common, so their rests are related beyond chance.
    related = (directions @ directions.T).fill_diagonal_(0).abs().amax(dim=1)
    chance = 3.5 / len(step) ** 0.5
    alone = (related < chance) & (round.usual(related[:, None]) > chance)
    return ((multiples - 1).abs() < ECHO + chance * rests.norm(dim=1) / step.norm()) & (
        exact | alone
    )
