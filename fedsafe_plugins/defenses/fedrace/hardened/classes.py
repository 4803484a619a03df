"""Signals for a classifier: what each row of the last layer is pulled toward.

Cross-entropy raises a class's row only by that class's examples, so an honest row that rises
moves toward its own class. Mislabelled examples break this in one of two ways. Those of one
class pull the row toward that class (a flip). Those of all classes, or a reversed update, raise
the row without moving it toward its own (a backdoor).
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedsafe_hooks import Changes, Memory
from fedsafe_plugins.defenses.fedrace.hardened.suspicion import Signal
from fedsafe_plugins.kernels import inner_products, median
from fedsafe_plugins.models.classifier.deviance import client_residuals, median_representations
from fedsafe_plugins.models.classifier.head import Head
from fedsafe_plugins.models.classifier.representations import stack_evidence

RIDGE = 0.01
# An oddity that a second client shows too counts up to this many times more.
ECHO = 2.3
# A row teaches its class's direction if it is less odd than this share of a usual client's worst.
BELIEVED = 0.7
# The share of the learned directions that is kept over 16 accepted replies.
KEPT = 0.9
# A median representation counts in full from this many holders of the class.
ENOUGH_HOLDERS = 6


class ClassSignals:
    """Splits each row's change into a *rise*, along what all inputs share, and the rest.

    The rest is compared with each class's direction, which accepted updates teach and class
    representations, where they are sent, make sharper.
    """

    def __init__(self, changes: Changes, head: Head, trusted: Tensor, memory: Memory) -> None:
        layout = changes.layout
        self._heads = head.read([update.state for update in changes.updates], layout)
        weights, biases = head.read([layout.global_state], layout)
        rows, offsets = self._heads[0] - weights, self._heads[1] - biases
        evidence = stack_evidence(changes.select(trusted.nonzero().flatten().tolist()))
        trusted = trusted.to(layout.device)

        # The size of a change is another signal's job. Softmax ignores what all rows share, so
        # each client's shared part is replaced by the usual one and can hide nothing.
        shared = rows.mean(dim=1, keepdim=True)
        size = rows.sub_(shared).flatten(1).norm(dim=1)[:, None, None] / head.classes**0.5
        self._measured = size.flatten().cpu() > 0
        size = size.clamp(min=1e-20)
        rows.div_(size).add_((shared / size)[trusted].median(dim=0).values)

        # A bias is the weight of a constant input: what moves with it is what inputs share.
        common = (normalize(offsets, dim=1) * trusted[:, None]).flatten() @ rows.flatten(0, 1)
        self._medians = None
        self._claimed = torch.zeros_like(rows[0])
        if evidence:
            everybody = torch.arange(len(evidence[0]))[None]
            self._medians = medians, known = median_representations(*evidence, everybody)
            mean = medians[0].sum(dim=0) / known.sum().clamp(min=1)
            common = common if head.bias else mean
            holders = (evidence[1].sum(dim=0) / ENOUGH_HOLDERS).clamp(max=1)[:, None]
            self._claimed = _directions(medians[0] - mean, normalize(common, dim=0)) * holders
        self._common = normalize(common, dim=0)
        self._rise = rows @ self._common
        self._rest = rows.addcmul_(self._rise[..., None], self._common, value=-1)

        learned = memory.run.get("classes")
        if learned is None or learned.shape != rows.shape[1:]:
            self._compare_with(median(rows[trusted].flatten(1)).view(rows.shape[1:]))
            learned = self._learn(trusted)
            # So few would be compared with little but themselves.
            self._measured &= len(changes) > 3
        self._compare_with(learned)

    def signals(self) -> list[Signal]:
        """Unearned rise, foreign pull, and the paper's deviance."""
        directions, classes = self._directions, len(self._directions)
        unearned, raised = _corroborated(self._unearned).max(dim=1)

        # Ridge regression of each row on the class directions says which classes pulled it.
        identity = torch.eye(classes).to(directions)
        readers = torch.linalg.solve(directions @ directions.T + RIDGE * identity, directions)
        pulls = inner_products(self._rest.flatten(0, 1), normalize(readers, dim=1))
        pulls = pulls.view(-1, classes, classes).mul_((1 - identity) * self._known[:, None])
        # A client's main class has a long row, which magnifies any error in the directions.
        pulls /= self._rest.norm(dim=2, keepdim=True).clamp(min=1).sqrt()
        foreign, pair = _corroborated(pulls.flatten(1)).max(dim=1)

        deviance = torch.full(unearned.shape, torch.nan)
        if self._medians:
            # Like a logarithm, but Eq. 12 can be negative.
            residuals = client_residuals(*self._heads, *self._medians)[0]
            deviance = (residuals / classes).asinh()
        # Honest clients vary more where the rows are few or short.
        few = max(1, 100 / classes, 256 / directions.shape[1]) ** 0.5
        return [
            Signal(
                self._if_measured(unearned),
                least_spread=0.04 * few,
                # As a few classes are learned, only hard examples raise a row, and they look odd.
                relative_spread=0.45 * (few - 1),
                most_spread=0.12 * few,
                describe=lambda i, _: (
                    f"raises class {raised[i]} without examples that look like it"
                ),
            ),
            Signal(
                self._if_measured(foreign),
                least_spread=0.018 * few,
                most_spread=0.045 * few,
                describe=lambda i, _: (
                    f"pulls class {pair[i] % classes} toward class {pair[i] // classes}"
                ),
            ),
            Signal(
                self._if_measured(deviance),
                least_spread=0.15,
                describe=lambda i, _: "its last layer misreads the round's class representations",
            ),
        ]

    def remember(self, passed: Tensor, memory: Memory) -> None:
        """Refine the class directions with the accepted updates."""
        seen, before = self._learn(passed).cpu(), memory.run.get("classes")
        if before is not None and before.shape == seen.shape:
            seen += KEPT ** (int(passed.sum()) / 16) * before
        memory.run["classes"] = seen

    def _compare_with(self, learned: Tensor) -> None:
        directions = _directions(learned.to(self._rest), self._common) + self._claimed
        # Little is known of a rare class, and its few holders must not be accused for that.
        self._known = directions.norm(dim=1).clamp(max=1)
        self._directions = normalize(directions, dim=1)
        lengths = self._rest.norm(dim=2).clamp(min=1e-12)
        toward_own = torch.einsum("ncd,cd->nc", self._rest, self._directions) / lengths
        # What a row may teach is judged without that allowance, or a backdoor would teach first.
        self._doubt = self._rise.clamp(0, 1) * (1 - toward_own)
        self._unearned = self._doubt * (self._rise.clamp(min=1) * self._known).sqrt()

    def _learn(self, clients: Tensor) -> Tensor:
        """The rows that rise more than most point to their classes."""
        bound = BELIEVED * self._doubt.amax(dim=1).median()
        believed = (self._doubt <= bound) & clients.to(bound.device)[:, None]
        weights = (self._rise - self._rise.median()).clamp(0, 1) * believed
        return torch.einsum("nc,ncd->cd", weights, self._rest)

    def _if_measured(self, values: Tensor) -> Tensor:
        return values.cpu().where(self._measured, torch.nan)[:, None]


def _corroborated(values: Tensor) -> Tensor:
    """Honest clients are each odd in their own way; accomplices are odd in the same column."""
    second = values.where(values < values.amax(dim=0), 0).amax(dim=0)
    # Among few columns, honest clients meet by chance.
    return values + ECHO * math.exp(-len(values) / values.shape[1]) * values.minimum(second)


def _directions(vectors: Tensor, common: Tensor) -> Tensor:
    """Without their common part, and of length 1, or less for one shorter than most."""
    vectors = vectors - (vectors @ common)[:, None] * common
    lengths = vectors.norm(dim=1, keepdim=True)
    return vectors / lengths.clamp(min=float(lengths.median()) + 1e-20)
