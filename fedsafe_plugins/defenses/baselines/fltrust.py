"""FLTrust."""

from collections.abc import Callable, Mapping

from pydantic import Field, ImportString
from torch import Tensor

from fedsafe_hooks import (
    Aggregate,
    Changes,
    ConfigError,
    Layout,
    Plugin,
    Score,
    SkipRound,
    State,
    hookimpl,
)

# Below this the squares in a norm underflow, and scaling up would magnify what was missed.
_ZERO_NORM = 1e-15


class FLTrust(Plugin):
    """Average the changes at the length of the server's own, u_0, by max(0, cos(u_i, u_0)).

    `train` takes a copy of the global state, trains it on a little clean data, and returns the
    new state. A client with no trust is excluded and flagged; the others' verdicts have a weight
    of 1, and the cosine as their value. Needs no honest majority. Ignores example counts.

    Paper: Cao et al., FLTrust: Byzantine-robust Federated Learning via Trust Bootstrapping,
    NDSS 2021.
    """

    train: ImportString[Callable[[State], State]] = Field(
        description="the server's training step: a function, or 'module:function'"
    )

    @hookimpl
    def aggregate(self, changes: Changes) -> Aggregate:
        own = self._own_change(changes.layout)
        length = float(own.norm())
        if length < _ZERO_NORM:
            raise SkipRound("the server's own training changed nothing")
        cosines = (changes.dot(own / length) / changes.norms).where(changes.norms > _ZERO_NORM, 0.0)
        scores = {
            id_: Score(1, "", cosine, 0)
            if cosine > 0
            else Score(0, f"its cosine to the server's own change is {cosine:.2f}", cosine, 0)
            for id_, cosine in zip(changes.ids, cosines.tolist(), strict=True)
        }
        trust = cosines.clamp(min=0)
        if not trust.any():
            raise SkipRound("no change points the way of the server's own", scores)
        factors = trust / trust.sum() * length / changes.norms.clamp(min=_ZERO_NORM)
        return Aggregate(changes.weighted_sum(factors), scores)

    def _own_change(self, layout: Layout) -> Tensor:
        start = layout.global_state
        trained = self.train({key: tensor.detach().clone() for key, tensor in start.items()})
        for key in layout.keys:
            tensor = trained.get(key) if isinstance(trained, Mapping) else None
            if not (isinstance(tensor, Tensor) and tensor.shape == start[key].shape):
                raise ConfigError(
                    f"train must return the whole trained state, with {key!r} of shape "
                    f"{tuple(start[key].shape)}."
                )
        own = layout.flatten(trained).sub_(layout.flatten(start))
        if not own.norm().isfinite():
            raise ConfigError("train returned NaN or infinity. Lower its learning rate.")
        return own
