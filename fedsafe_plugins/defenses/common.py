"""Steps that several rules have in common."""

from collections.abc import Sequence

from torch import Tensor

from fedsafe_hooks import FLAG_BELOW, ConfigError, Layout, Score, Scores


def keep_lowest(ids: Sequence[str], values: Tensor, keep: int, measure: str) -> Scores:
    """Exclude all but the `keep` clients with the lowest values. Ties go to the lower id."""
    ranked, order = (part.tolist() for part in values.sort(stable=True))
    return {
        ids[i]: Score(
            weight=float(rank < keep),
            reason=""
            if rank < keep
            else f"ranks {rank + 1} of {len(ids)} by {measure}; {keep} kept",
            value=ranked[rank],
            threshold=ranked[keep - 1],
        )
        for rank, i in enumerate(order)
    }


def score_shares(ids: Sequence[str], shares: Tensor, values: Tensor, measure: str) -> Scores:
    """Report a rule's own averaging weights: under half of an even share, a client is flagged."""
    weights = (shares * len(ids)).clamp(max=1).tolist()
    return {
        id_: Score(
            weight,
            f"its {measure} earns {weight:.0%} of an even share" if weight < FLAG_BELOW else "",
            value,
        )
        for id_, weight, value in zip(ids, weights, values.tolist(), strict=True)
    }


def tolerated_attackers(malicious: int | None, most: int) -> int:
    """The option `malicious`, or the most that a round tolerates once clients have dropped out."""
    return most if malicious is None else min(malicious, most)


def clip_factors(norms: Tensor, bound: float | Tensor) -> Tensor:
    """min(1, bound / norm), which is 1 for a zero vector."""
    return (bound / norms).where(norms > bound, 1.0)


def recall(vector: Tensor | None, layout: Layout) -> Tensor:
    """A model-sized vector from a rule's memory, on the model's device. Zero at first."""
    if vector is None:
        return layout.empty(layout.size).zero_()
    if vector.shape != (layout.size,):
        raise ConfigError(
            f"its history is of a model with {vector.numel():,} values, and this one has "
            f"{layout.size:,}. Use a new guard for a new model."
        )
    return vector.to(layout.device, layout.dtype)
