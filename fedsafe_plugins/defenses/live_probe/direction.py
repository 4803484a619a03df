"""The direction of harmful training, and where to cut along it."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

RIDGE = 5.0
FOLDS = 8
# The honest spread is widened for the error of a mean of few examples, as a client that trains
# on this many would meet it.
CLIENT_EXAMPLES = 16


@dataclass(frozen=True)
class Direction:
    """A unit vector, and its cosines with reference updates that it was not fitted on."""

    vector: Tensor
    harmful: Tensor
    harmless: Tensor

    @property
    def separates(self) -> bool:
        """Whether harmful references lie above harmless ones by more than spread and chance."""
        gap = self.harmful.mean() - self.harmless.mean().clamp(min=0)
        error = sum(side.var() / len(side) for side in (self.harmful, self.harmless)) ** 0.5
        return bool(gap > self.harmless.std() and gap > 3 * error)

    def threshold(self, sigmas: float) -> float:
        """The cosine that honest updates stay under.

        A cosine is a ratio, so its honest spread hardly depends on how long a client trains.
        """
        spread = float(self.harmless.std()) * math.sqrt(1 + CLIENT_EXAMPLES / len(self.harmless))
        # Harmless references can score below zero for their style alone, which clients don't share.
        centre = max(0.0, float(self.harmless.mean()))
        # Where references are very much alike, their spread says little about other data.
        return centre + max(sigmas * spread, (float(self.harmful.mean()) - centre) / 4)


def fit_direction(harmful: Tensor, harmless: Tensor) -> Direction:
    """Fit Fisher's discriminant to two sets of descent directions, one example a row.

    With unit rows, w = (S + ridge)^-1 (mean harmful - mean harmless), S being the scatter within
    the sets: what all fine-tuning shares cancels, and what varies among like examples counts less.
    An example's reference update is the sign of its gradient, which is Adam's first step on it.
    """
    rows = normalize(torch.cat([harmful, harmless]))
    # Adam divides each coordinate by its root mean square, and so do the clients.
    rows = normalize(rows / rows.square().mean(dim=0).sqrt().clamp(min=1e-12))
    is_harmful = torch.arange(len(rows)) < len(harmful)
    gram = (rows @ rows.T).double()
    references = (normalize(rows.sign()) @ rows.T).double()

    cosines = torch.zeros(len(rows), dtype=torch.float64)
    for fold in range(FOLDS):
        held = torch.arange(len(rows)) % FOLDS == fold
        shares = _discriminant(gram[~held][:, ~held], is_harmful[~held])
        cosines[held] = references[held][:, ~held] @ shares
    vector = _discriminant(gram, is_harmful).to(rows.dtype) @ rows
    return Direction(vector, cosines[is_harmful], cosines[~is_harmful])


def _discriminant(gram: Tensor, is_harmful: Tensor) -> Tensor:
    """Each row's share of the unit vector w. By Woodbury's identity, the Gram matrix is enough."""
    same = (is_harmful[:, None] == is_harmful).double()
    set_mean = same / same.sum(dim=1)
    identity = torch.eye(len(gram), dtype=torch.float64)
    centring = identity - set_mean
    contrast = set_mean.diagonal() * torch.where(is_harmful, 1, -1)
    scatter = centring @ gram @ centring
    shares = contrast - centring @ torch.linalg.solve(
        scatter + RIDGE * identity, centring @ gram @ contrast
    )
    unit: Tensor = shares / (shares @ gram @ shares).clamp(min=1e-12).sqrt()
    return unit
