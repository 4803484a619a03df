"""The last layer, run on the class representations that clients send for `fedrace`.

A client's representations say how its data should move the last layer. The median
representations are realistic inputs, on which the server can see what an update does.
"""

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize

from fedsafe_plugins.defenses.auto.measurements import Measurements
from fedsafe_plugins.models.classifier.deviance import median_representations, shared_classes
from fedsafe_plugins.models.classifier.representations import COUNTS, REPRESENTATIONS

FEATURES = [
    "explained",
    "explained_bias",
    "unexplained_row",
    "claimed_loss",
    "worst_claimed_loss",
    "class_likeness",
    "worst_class_likeness",
    "shift",
    "margin",
    "worst_margin",
    "worst_held_margin",
]
# The most logits that are held at a time.
MOST_LOGITS = 1 << 22


def measure(round: Measurements) -> dict[str, Tensor]:
    layout, evidence = round.changes.layout, [update.evidence for update in round.changes.updates]
    senders = [i for i, sent in enumerate(evidence) if REPRESENTATIONS in sent]
    if round.head is None or not senders:
        return {}
    claimed, counts = (
        torch.stack([evidence[i][name].detach().to(layout.device, layout.dtype) for i in senders])
        for name in (REPRESENTATIONS, COUNTS)
    )
    rows, offsets = (x[senders] for x in round.head_changes)
    weights, biases = round.global_head
    shares = normalize(counts, p=1)

    step = max(1, MOST_LOGITS // len(weights) ** 2)
    parts = (
        _descend(*x, weights, biases)
        for x in zip(claimed.split(step), shares.split(step), strict=True)
    )
    expected, expected_offsets, losses = map(torch.cat, zip(*parts, strict=True))
    expected = normalize(expected.flatten(1), eps=1e-30).view_as(rows) * len(weights) ** 0.5
    values = [
        (expected * rows).sum(dim=2).mean(dim=1),
        cosine_similarity(expected_offsets, offsets, eps=1e-30),
        (rows - expected).norm(dim=2).amax(dim=1).log1p(),
        ((losses * shares).sum(dim=1) + 0.01).log(),
        ((losses * shares).amax(dim=1) + 0.01).log(),
    ]
    if (held := shared_classes(counts > 0)).any():
        [medians], [known] = median_representations(claimed, held, torch.arange(len(held))[None])
        values += _against_medians(claimed, shares * known, medians, known)
        values += _margins(rows, shares, medians, known, medians @ weights.T + biases)
    measured = torch.full((len(values), len(evidence)), torch.nan)
    measured[:, senders] = torch.stack(values).float().cpu()
    return dict(zip(FEATURES, measured, strict=False))


def _descend(
    claimed: Tensor, shares: Tensor, weights: Tensor, biases: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The step of gradient descent on each client's representations, and each class's loss."""
    log_probabilities = (claimed @ weights.T + biases).log_softmax(dim=2)
    errors = (torch.eye(len(weights)).to(weights) - log_probabilities.exp()) * shares[..., None]
    return errors.mT @ claimed, errors.sum(dim=1), -log_probabilities.diagonal(dim1=1, dim2=2)


def _against_medians(
    claimed: Tensor, shares: Tensor, medians: Tensor, known: Tensor
) -> list[Tensor]:
    """Another scanner moves all of a client's classes alike. A wrong label moves one."""
    centre = medians.sum(dim=0) / known.sum()
    spread = ((medians - centre).norm(dim=1) * known).sum() / known.sum()
    shift = (normalize(shares, p=1)[:, None] @ (claimed - medians)).norm(dim=(1, 2)) / spread
    likeness = cosine_similarity(claimed - centre, medians - centre, dim=2)
    worst = ((1 - likeness) * shares.sqrt()).amax(dim=1)
    return [(likeness * shares).sum(dim=1) / shares.sum(dim=1), worst, shift.log1p()]


def _margins(
    rows: Tensor, shares: Tensor, medians: Tensor, known: Tensor, logits: Tensor
) -> list[Tensor]:
    """How an update moves each median's lead over the class that it is most taken for."""
    rivals = logits.where(~torch.eye(len(logits)).to(known), -torch.inf).argmax(dim=1)
    gains = ((rows - rows[:, rivals]) * normalize(medians)).sum(dim=2)
    held = gains * (shares * len(logits)).clamp(max=1)
    return [
        (gains * shares).sum(dim=1).asinh(),
        gains.amin(dim=1).asinh(),
        held.amin(dim=1).asinh(),
    ]
