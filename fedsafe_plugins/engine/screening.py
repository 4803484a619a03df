"""Screening: dropping what can't be aggregated, at the cost of its sender alone."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from fedsafe_hooks import (
    Changes,
    ClientUpdate,
    ConfigError,
    Evidence,
    Layout,
    Needs,
    NoUpdate,
    State,
)
from fedsafe_plugins.config.model import Config
from fedsafe_plugins.engine.averaging import WeightedChanges
from fedsafe_plugins.engine.limit import model_length
from fedsafe_plugins.engine.well_formed import first_non_finite, screen_form
from fedsafe_plugins.models.state import never_negative

# The square of this, and so every distance and inner product, still fits in float32.
MAX_NORM = 1e18
# No setting of an honest client's optimiser gives a change this many times the others' and the
# model's own length. With only one other reply, which may be the false one, it is squared.
ABSURD = 1e3


@dataclass(frozen=True)
class Screened:
    """A round's replies, sorted."""

    changes: Changes
    dropped: list[NoUpdate]
    finite: Changes
    """All that a plain mean could take, which is what monitor mode averages."""


def screen(
    layout: Layout,
    replies: Sequence[ClientUpdate | NoUpdate],
    config: Config,
    needs: Sequence[Needs],
    check_evidence: Callable[[Evidence], str | None] = lambda evidence: None,
) -> Screened:
    """Split replies into those that can be aggregated, and the rest. `needs` are the defenses'."""
    passed, dropped = screen_form(layout, replies, check_evidence)
    finite = changes = Changes(layout, passed)
    problems: dict[str, str] = {}
    if passed and (needs or not _mean_is_sound(changes, config.max_examples_ratio)):
        _share_first_pass(changes, needs)
        if (broken := _with_broken_model(changes, config)) is not None:
            return replace(broken, dropped=dropped + broken.dropped)
        finite, unusable = _screen_norms(changes)
        dropped += unusable
        sizes = finite.norms.tolist() if finite else []
        for i in beyond_the_others(sizes, lambda: model_length(layout)):
            problems[finite.ids[i]] = "its change is thousands of times as long as is usual"
    problems |= _absurd_in_excluded(finite) | _negative(finite)
    dropped += [NoUpdate(id_, "rejected", reason) for id_, reason in problems.items()]
    kept = [i for i, id_ in enumerate(finite.ids) if id_ not in problems]
    return Screened(finite.select(kept), dropped, finite)


def beyond_the_others(
    sizes: Sequence[float], scale: Callable[[], float] | None = None
) -> list[int]:
    """Which sizes are absurd beside the others', and beside `scale()`, which is at least 1.

    Without that scale, clients who change next to nothing would get the honest ones rejected. If
    none is given, a majority's size will do.
    """
    if len(sizes) > 2:
        times, typical = ABSURD, statistics.median_high(sizes)
    else:
        times, typical = ABSURD**2, min(sizes) if len(sizes) == 2 else 0
    if scale or len(sizes) < 3 or not typical:
        typical = max(typical, 1)
    if max(sizes, default=0) <= times * typical:
        return []
    bound = times * max(typical, scale() if scale else 0)
    return [i for i, size in enumerate(sizes) if size > bound]


def claimed_counts(changes: Changes) -> list[float]:
    """Each client's example count, as it was sent."""
    return [update.num_examples for update in changes.updates]


def capped_counts(counts: Sequence[float], ratio: float | None) -> list[float]:
    """Example counts, none above `ratio` times their lower median."""
    if ratio is None or not counts:
        return list(counts)
    cap = ratio * statistics.median_low(counts)
    return [min(count, cap) for count in counts]


def length(tensor: Tensor, only_finite: bool = True) -> float:
    """The length of a tensor's values, in a precision that can't overflow."""
    quick = torch.linalg.vector_norm(tensor.detach()) if tensor.dtype is torch.float32 else math.inf
    if math.isfinite(quick):
        return float(quick)
    values = tensor.detach().cpu()
    values = (values.abs() if values.is_complex() else values).double()
    return float((values.nan_to_num(0, 0, 0) if only_finite else values).norm())


def _mean_is_sound(changes: Changes, ratio: float | None) -> bool:
    """A bad value also shows in the mean, which is kept: a clean round reads each update once."""
    shares = WeightedChanges(changes, capped_counts(claimed_counts(changes), ratio)).shares
    longest = 2 * float(changes.weighted_sum(shares).norm()) / float(shares.min())
    return longest <= ABSURD or longest <= min(ABSURD * model_length(changes.layout), MAX_NORM)


def _share_first_pass(changes: Changes, needs: Sequence[Needs]) -> None:
    """Get the norms from a pass over the updates that a defense would make anyway."""
    if any(each.gram for each in needs):
        _ = changes.gram
    elif passes := [each.first_pass for each in needs if each.first_pass]:
        changes.once(passes[0])
    elif len(needs) == 1 and needs[0].per_coordinate:
        changes.precompute(needs[0].per_coordinate)


def _with_broken_model(changes: Changes, config: Config) -> Screened | None:
    """If the global state itself isn't finite, no change can be measured."""
    layout, old = changes.layout, changes.layout.global_state
    if changes.norms.isfinite().any():
        return None
    if not (broken := [key for key in layout.keys if not old[key].isfinite().all()]):
        return None
    problem = f"{broken[0]!r} in the global state holds NaN or infinity"
    if config.enforcing:
        raise ConfigError(
            f"{problem}. Give the server a finite model to start from, or list it under `exclude`."
        )
    # A monitored run must go on as it would have, so those tensors are averaged by value.
    rest = [key for key in layout.keys if key not in broken]
    plain = Changes(Layout(old, rest), changes.updates) if rest else changes.select([])
    lost = [NoUpdate(id_, "lost", problem) for id_ in changes.ids]
    return Screened(changes.select([]), lost, plain)


def _screen_norms(changes: Changes) -> tuple[Changes, list[NoUpdate]]:
    """Drop the changes that aren't finite, or would overflow."""
    layout, usable = changes.layout, (changes.norms <= MAX_NORM).tolist()
    if all(usable):
        return changes, []
    dropped = []
    for update in (update for update, ok in zip(changes.updates, usable, strict=True) if not ok):
        key = first_non_finite({key: update.state[key] for key in layout.keys})
        reason = f"{key!r} holds NaN or infinity" if key else f"its change exceeds {MAX_NORM:.0e}"
        dropped.append(NoUpdate(update.client_id, "rejected", reason))
    return changes.select([i for i, ok in enumerate(usable) if ok]), dropped


def _absurd_in_excluded(changes: Changes) -> dict[str, str]:
    """No norm shows these tensors' values. Integers take a median, which no size can move."""
    problems = {}
    for key in changes.layout.excluded:
        if (old := changes.layout.global_state[key]).is_floating_point() or old.is_complex():
            sizes = [length(update.state[key]) for update in changes.updates]
            overflowing = [i for i, size in enumerate(sizes) if not size <= MAX_NORM]
            for i in (*overflowing, *beyond_the_others(sizes, partial(length, old))):
                problems[changes.ids[i]] = f"{key!r} holds an absurd value"
    return problems


def _negative(changes: Changes) -> dict[str, str]:
    """One negative variance makes every output of the model NaN."""
    old, problems = changes.layout.global_state, {}
    if not (keys := never_negative(old)):
        return {}
    layout = Layout(old, keys)

    def joined(state: State) -> Tensor:
        # Layout.flatten would make two more calls for each of a deep network's many vectors.
        return torch.cat([x if x.ndim == 1 else x.ravel() for x in layout.tensors(state)])

    # Nobody is blamed for a value that the server sent.
    lowest = joined(old).clamp(max=0)
    for update in changes.updates:
        if (joined(update.state) < lowest).any():
            key = min(keys, key=lambda key: float(update.state[key].min()))
            problems[update.client_id] = f"{key!r} holds a negative variance"
    return problems
