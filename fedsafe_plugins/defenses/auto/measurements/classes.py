"""What each row of a classifier's last layer is pulled toward.

Cross-entropy raises a class's row only by that class's examples, so an honest row that rises
moves toward its own class. Mislabelled examples break this.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedsafe_hooks import Changes, Memory
from fedsafe_plugins.kernels import median
from fedsafe_plugins.models.classifier.deviance import median_representations
from fedsafe_plugins.models.classifier.head import Head
from fedsafe_plugins.models.classifier.representations import stack_evidence

# An oddity that a second client shows too counts up to this many times more.
CORROBORATION_GAIN = 2.3
# A row teaches its class's direction if it is less odd than this share of a usual client's worst.
MOST_MISMATCH_TO_LEARN = 0.7
# The share of the learned directions that is kept over 16 accepted replies.
KEPT = 0.9
# A median representation counts in full from this many holders of the class.
ENOUGH_HOLDERS = 6


class ClassChanges:
    """Splits each row's change into a *rise*, along what all inputs share, and the rest.

    The rest is compared with each class's direction, which accepted updates teach and class
    representations, where they are sent, make sharper. `rise` is [n, classes], and so is
    `mismatch`, a rise that doesn't move toward its own class. `rest` is [n, classes, features].
    """

    def __init__(self, changes: Changes, head: Head, trusted: Tensor, memory: Memory) -> None:
        layout = changes.layout
        self.heads = head.read([update.state for update in changes.updates], layout)
        weights, biases = head.read([layout.global_state], layout)
        rows, offsets = self.heads[0] - weights, self.heads[1] - biases
        evidence = stack_evidence(changes.select(trusted.nonzero().flatten().tolist()))
        trusted = trusted.to(layout.device)
        # Honest clients vary more where the rows are few or short.
        self.spread_factor = max(1, 100 / head.classes, 256 / head.features) ** 0.5

        # The size of a change is another signal's job. Softmax ignores what all rows share, so
        # each client's shared part is replaced by the usual one and can hide nothing.
        shared = rows.mean(dim=1, keepdim=True)
        size = rows.sub_(shared).flatten(1).norm(dim=1)[:, None, None] / head.classes**0.5
        self._measured = size.flatten().cpu() > 0
        size = size.clamp(min=1e-20)
        usual = (shared / size)[trusted].sort(dim=0).values
        rows.div_(size).add_(usual[(len(usual) - 1) // 2])

        # A bias is the weight of a constant input: what moves with it is what inputs share.
        common = (normalize(offsets, dim=1) * trusted[:, None]).flatten() @ rows.flatten(0, 1)
        self.medians = None
        self._claimed = torch.zeros_like(rows[0])
        if evidence:
            everybody = torch.arange(len(evidence[0]))[None]
            self.medians = medians, known = median_representations(*evidence, everybody)
            mean = medians[0].sum(dim=0) / known.sum().clamp(min=1)
            common = common if head.bias else mean
            holders = (evidence[1].sum(dim=0) / ENOUGH_HOLDERS).clamp(max=1)[:, None]
            self._claimed = _directions(medians[0] - mean, normalize(common, dim=0)) * holders
        self._common = normalize(common, dim=0)
        self.rise = rows @ self._common
        self.rest = rows.addcmul_(self.rise[..., None], self._common, value=-1)

        learned = memory.run.get("classes")
        if learned is None or learned.shape != rows.shape[1:]:
            self._compare_with(median(rows[trusted].flatten(1)).view(rows.shape[1:]))
            learned = self._learn(trusted)
            # So few would be compared with little but themselves.
            self._measured &= len(changes) > 3
        self._compare_with(learned)

    def if_measured(self, values: Tensor) -> Tensor:
        """[n, 1]: one value per client, with NaN where the last layer can't be judged."""
        return values.cpu().where(self._measured, torch.nan)[:, None]

    def remember(self, passed: Tensor, memory: Memory) -> None:
        """Refine the class directions with the accepted updates."""
        seen, before = self._learn(passed).cpu(), memory.run.get("classes")
        if before is not None and before.shape == seen.shape:
            seen += KEPT ** (int(passed.sum()) / 16) * before
        memory.run["classes"] = seen

    def _compare_with(self, learned: Tensor) -> None:
        directions = _directions(learned.to(self.rest), self._common) + self._claimed
        # Little is known of a rare class, and its few holders must not be accused for that.
        self.known = directions.norm(dim=1).clamp(max=1)
        self.directions = normalize(directions, dim=1)
        lengths = self.rest.norm(dim=2).clamp(min=1e-12)
        toward_own = torch.einsum("ncd,cd->nc", self.rest, self.directions) / lengths
        # This makes no allowance for rare classes, or a backdoor would be the first to teach one.
        self.mismatch = self.rise.clamp(0, 1) * (1 - toward_own)

    def _learn(self, clients: Tensor) -> Tensor:
        """The rows that rise more than most point to their classes."""
        bound = MOST_MISMATCH_TO_LEARN * self.mismatch.amax(dim=1).median()
        teaches = (self.mismatch <= bound) & clients.to(bound.device)[:, None]
        weights = (self.rise - self.rise.median()).clamp(0, 1) * teaches
        return torch.einsum("nc,ncd->cd", weights, self.rest)


def corroborated(values: Tensor, witnesses: int = 1) -> Tensor:
    """Honest clients are each odd in their own way; accomplices are odd in the same column.

    A value is raised as far as `witnesses` other clients show it too.
    """
    shown = values.amax(dim=0)
    for _ in range(witnesses):
        shown = values.where(values < shown, 0).amax(dim=0)
    # Among few columns, honest clients meet by chance.
    gain = CORROBORATION_GAIN * math.exp(-len(values) / values.shape[1])
    return values + gain * values.minimum(shown)


def _directions(vectors: Tensor, common: Tensor) -> Tensor:
    """Without their common part, and of length 1, or less for one shorter than most."""
    vectors = vectors - (vectors @ common)[:, None] * common
    lengths = vectors.norm(dim=1, keepdim=True)
    return vectors / lengths.clamp(min=float(lengths.median()) + 1e-20)
