"""What each row of a classifier's last layer is pulled toward.

Cross-entropy raises a class's row only by that class's examples, so an honest row that rises
moves toward its own class. Wrong labels and triggers break this.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedsafe_plugins.defenses.auto.measurements import Measurements

_ROWS = ("longest", "raised", "opposed")
_MEASURES = (
    "extent",
    "length",
    "rise",
    "toward_model",
    "toward_peers",
    "counter",
    "shared",
    "common",
)
FEATURES = [
    "few_classes",
    "toward_model",
    "toward_peers",
    *(f"{row}_{name}" for row in _ROWS for name in _MEASURES),
    "pull",
    "pull_gap",
    "mean_pull",
    "pull_shared",
    "pull_loss",
    "pull_both",
    "pull_support",
    "pulls_shared",
]
# The share of the classes' learned directions that is kept for the next round.
KEPT = 0.8
# Only this many of a client's rows are compared with every class.
MOST_ROWS = 12
RIDGE = 0.05


def measure(round: Measurements) -> dict[str, Tensor]:
    if round.head is None:
        return {}
    rows, offsets = round.head_changes
    n, classes, _ = rows.shape
    peers = round.peers.to(rows)
    # A bias is the weight of a constant input: what moves with it is what all inputs share.
    common = normalize((normalize(offsets) * peers[:, None]).flatten() @ rows.flatten(0, 1), dim=0)
    rise = rows @ common
    rest = rows - rise[..., None] * common
    lengths, rest_lengths = rows.norm(dim=2), rest.norm(dim=2).clamp(min=1e-6)

    # A class lies where the model's row for it points, and where its holders move that row.
    weights = round.global_head[0] - round.global_head[0].mean(dim=0)
    model = normalize(weights - (weights @ common).outer(common))
    toward_model = (rest * model).sum(dim=2)
    holding = (rise - rise.mean(dim=1, keepdim=True)).clamp(0, 1) + 0.2
    taught = (holding * peers[:, None] / rest_lengths.clamp(min=1))[..., None] * rest
    learned = taught.sum(dim=0) + KEPT * round.memory.run.get("taught", torch.zeros(())).to(rest)
    round.memory.run["taught"] = learned.cpu()
    learned = learned - (learned @ common).outer(common)
    toward_peers = (rest * normalize(learned - taught, dim=2)).sum(dim=2)
    toward = (toward_model + toward_peers) / 2

    usual = round.usual(lengths).nan_to_num(1)
    extents = torch.stack(
        [
            ((lengths + 0.3) / (usual + 0.3)).log(),
            rise.relu() * (1 - toward / rest_lengths),
            -toward,
        ]
    )
    extent, chosen = extents.max(dim=2)
    round.classes = dict(zip(_ROWS, chosen.cpu(), strict=True))
    clients = torch.arange(n, device=rows.device)
    picked, length = rows[clients, chosen], lengths[clients, chosen]
    # A swap lowers one row by just what it adds to another. A backdoor lowers every other row.
    counter = (rows @ picked.permute(1, 2, 0)).amin(dim=1).T / length.square()
    by_measure = [
        extent.asinh(),
        length.log1p(),
        rise[clients, chosen] / length,
        (toward_model / rest_lengths)[clients, chosen],
        (toward_peers / rest_lengths)[clients, chosen],
        counter.clamp(min=-2),
        *_shared(round, extents, chosen).asinh(),
    ]
    values = [
        torch.full([n], 1 / classes),
        toward_model.mean(dim=1),
        toward_peers.mean(dim=1),
        *torch.stack(by_measure, dim=1).flatten(0, 1).cpu(),
        *_pulls(round, rest, normalize(normalize(learned) + 0.5 * model)),
    ]
    return dict(zip(FEATURES, values, strict=True))


def _pulls(round: Measurements, rest: Tensor, directions: Tensor) -> list[Tensor]:
    """How far a row moves toward another class, as it does when that class is given its label."""
    n, classes, _ = rest.shape
    # Ridge regression on the classes' directions tells classes apart that resemble each other.
    gram = directions @ directions.T + RIDGE * torch.eye(classes).to(rest)
    readers = normalize(torch.linalg.solve(gram, directions))
    # A client's main class has a long row, which would magnify any error in the directions.
    damped = rest / rest.norm(dim=2, keepdim=True).clamp(min=1).sqrt()
    own = (damped * readers).sum(dim=2)
    clients = torch.arange(n, device=rest.device)
    candidates = (damped.norm(dim=2) - own.relu()).topk(min(classes, MOST_ROWS)).indices
    pulls = damped[clients[:, None], candidates] @ readers.T
    is_own = candidates[..., None] == torch.arange(classes, device=rest.device)
    strongest, sources = pulls.masked_fill(is_own, -torch.inf).max(dim=2)
    # A true flip also lowers the row of the class whose examples were taken.
    losses = -own.gather(1, sources)
    both, best = (strongest + losses.minimum(strongest)).max(dim=1)
    target, source = candidates[clients, best], sources[clients, best]
    round.classes |= {"target": target.cpu(), "source": source.cpu()}
    # Honest clients are each odd in their own way. Accomplices pull between the same classes.
    evidence = ((strongest + losses.minimum(strongest)) / 2).relu().cpu()
    pairs = (candidates * classes + sources).cpu().unique(return_inverse=True)[1]
    given = evidence * round.peers[:, None]
    support = (pairs.flatten().bincount(given.flatten())[pairs] - given).relu()
    values = [
        strongest.amax(dim=1),
        (strongest - own.gather(1, candidates)).amax(dim=1),
        strongest.mean(dim=1),
        evidence.minimum(support).amax(dim=1),
        losses[clients, best],
        both,
        (evidence * support).sqrt().amax(dim=1),
        evidence.minimum(support).mean(dim=1) * 3,
    ]
    return [(3 * x).asinh() for x in values]


def _shared(round: Measurements, extents: Tensor, chosen: Tensor) -> Tensor:
    """[2, rows, n]: how odd the two oddest others are in the same class, as accomplices are."""
    theirs = extents.gather(2, chosen[:, None].expand(-1, chosen.shape[1], -1))
    theirs = theirs.where(round.others.T.to(theirs.device), -torch.inf)
    if len(round.changes) < 2:
        return theirs.transpose(0, 1).expand(2, -1, -1)
    return theirs.topk(2, dim=1).values.transpose(0, 1)
