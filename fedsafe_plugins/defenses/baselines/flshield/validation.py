"""The clients' side, measuring each candidate's loss by class, and pooling what they report."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedsafe_hooks import ConfigError, Evidence, State
from fedsafe_plugins.defenses.baselines.flshield.representatives import k_means
from fedsafe_plugins.models.batches import Inputs, labelled, run
from fedsafe_plugins.models.borrowing import borrowed
from fedsafe_plugins.models.state import model_keys

GAINS = "flshield.gains"
COUNTS = "flshield.counts"
# A candidate that overflows must lose, and not void the report of whoever measured it.
MAX_LOSS = 1e4


def measure(
    model: nn.Module, batches: Iterable[Any], states: Sequence[State], per_class: int
) -> dict[str, Tensor]:
    """How far each later state lowers the first one's mean loss: [candidates, classes]."""
    device = next(model.parameters()).device
    with torch.no_grad(), borrowed(model):
        samples = list(_first_of_each_class(labelled(batches, device), per_class))
        losses = torch.stack([_summed_losses(model, state, samples) for state in states])
    labels = torch.cat([labels for _, labels in samples])
    counts = labels.bincount(minlength=losses.shape[1]).cpu()
    return {GAINS: (losses[0] - losses[1:]) / counts.clamp(min=1), COUNTS: counts}


def pool(answers: Iterable[Evidence], candidates: int, seed: int) -> Tensor | None:
    """[candidates, classes]: the mean report of the larger of two groups of validators."""
    reports = [report for answer in answers if (report := _read(answer, candidates)) is not None]
    if not reports:
        return None
    [(shape, _)] = Counter(report.shape for report in reports).most_common(1)
    gains = torch.stack([report for report in reports if report.shape == shape])
    gains = gains.where(~gains.isnan(), gains.nanquantile(0.5, dim=0))
    gains = gains[:, :, ~gains[0, 0].isnan()]
    second = k_means(gains.flatten(1), 2, seed).bool()
    # Two groups of one size leave no reason to prefer either.
    if 2 * second.sum() != len(second):
        gains = gains[second if 2 * second.sum() > len(second) else ~second]
    return gains.mean(dim=0)


def _read(answer: Evidence, candidates: int) -> Tensor | None:
    """One validator's gains, with NaN for the classes that it lacks. None if malformed."""
    if GAINS not in answer or COUNTS not in answer:
        return None
    gains, held = answer[GAINS].cpu().double(), answer[COUNTS].cpu().double() > 0
    if held.dim() != 1 or gains.shape != (candidates, len(held)) or not held.any():
        return None
    return gains.clamp(-MAX_LOSS, MAX_LOSS).where(held, torch.nan)


def _first_of_each_class(
    batches: Iterable[tuple[Inputs, Tensor]], limit: int
) -> Iterator[tuple[Inputs, Tensor]]:
    seen: Counter[int] = Counter()
    for inputs, labels in batches:
        rows = []
        for row, label in enumerate(labels.tolist()):
            seen[label] += 1
            if seen[label] <= limit:
                rows.append(row)
        if rows and isinstance(inputs, Mapping):
            yield {key: value[rows] for key, value in inputs.items()}, labels[rows]
        elif rows and isinstance(inputs, Tensor):
            yield inputs[rows], labels[rows]


def _summed_losses(
    model: nn.Module, state: State, samples: Sequence[tuple[Inputs, Tensor]]
) -> Tensor:
    own = model.state_dict()
    tensors = {name: state[key].to(own[name]) for key, name in model_keys(state, own).items()}
    forward = partial(_call_with, model, tensors)
    sums = []
    for inputs, labels in samples:
        output = run(forward, inputs)
        logits = getattr(output, "logits", output)
        if not (isinstance(logits, Tensor) and logits.dim() == 2 and len(logits) == len(labels)):
            raise ConfigError("it needs a classifier that gives one row of logits an example.")
        if logits.shape[1] == 1:
            logits = nn.functional.pad(logits, (1, 0))
        losses = nn.functional.cross_entropy(logits.float(), labels, reduction="none")
        losses = losses.nan_to_num(MAX_LOSS).clamp(max=MAX_LOSS)
        # On the CPU, as a weighted count is not deterministic on CUDA.
        sums.append(labels.cpu().bincount(losses.cpu(), minlength=logits.shape[1]))
    return torch.stack(sums).sum(dim=0)


def _call_with(model: nn.Module, state: dict[str, Tensor], /, *args: Any, **kwargs: Any) -> Any:
    return torch.func.functional_call(model, state, args, kwargs, tie_weights=False)
