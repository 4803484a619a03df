"""FLTrust."""

from collections.abc import Callable, Mapping

import torch
from pydantic import Field, ImportString
from torch import Tensor

from fedsafe_hooks import (
    Aggregate,
    Changes,
    ConfigError,
    Needs,
    Plugin,
    Round,
    Score,
    SkipRound,
    State,
    hookimpl,
)
from fedsafe_plugins.models.borrowing import holding
from fedsafe_plugins.models.losses import batch_loss
from fedsafe_plugins.storage.codec import copy_values

# Below this the squares in a norm underflow, and scaling up would magnify what was missed.
_ZERO_NORM = 1e-15


class FLTrust(Plugin):
    """Average the changes at the length of the server's own, u_0, by max(0, cos(u_i, u_0)).

    u_0 comes from training the server's model on the server's data with SGD. It sets the length of
    every step, so train as the clients do. Or give `train`, which takes a copy of the global state
    and returns the trained one. A client with no trust is excluded and flagged; the others have a
    weight of 1, and the cosine as their value. Needs no honest majority. Ignores example counts.

    Paper: Cao et al., FLTrust: Byzantine-robust Federated Learning via Trust Bootstrapping,
    NDSS 2021.
    """

    train: ImportString[Callable[[State], State]] | None = Field(
        default=None, description="the server's training, as a function; None: SGD on its data"
    )
    learning_rate: float = Field(default=0.01, gt=0, description="of the server's SGD")
    epochs: int = Field(default=1, ge=1, description="passes over the server's data")

    def model_post_init(self, _: object) -> None:
        if self.train and (unused := self.model_fields_set & {"learning_rate", "epochs"}):
            raise ConfigError(f"{min(unused)} has no effect beside `train`. Remove one of them.")

    @property
    def needs(self) -> Needs:
        return Needs(server_model=not self.train, server_data=not self.train)

    @hookimpl
    def aggregate(self, round: Round, changes: Changes) -> Aggregate:
        own = self._own_change(round)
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

    def _own_change(self, round: Round) -> Tensor:
        layout, start = round.layout, round.global_state
        trained = self.train(copy_values(dict(start))) if self.train else self._descend(round)
        for key in layout.keys:
            tensor = trained.get(key) if isinstance(trained, Mapping) else None
            if not (isinstance(tensor, Tensor) and tensor.shape == start[key].shape):
                raise ConfigError(
                    f"train must return the whole trained state, with {key!r} of shape "
                    f"{tuple(start[key].shape)}."
                )
        own = layout.flatten(trained).sub_(layout.flatten(start))
        if not own.norm().isfinite():
            raise ConfigError(
                "the server's training gave NaN or infinity. Lower its learning rate."
            )
        return own

    def _descend(self, round: Round) -> State:
        model = round.server.model
        assert model is not None, "the guard checks Needs.server_model"
        with holding(model, round.global_state, round.seed) as live, torch.enable_grad():
            model.train()
            trained = [x for x in dict.fromkeys(live.values()) if x.requires_grad]
            for batch in list(round.server.data) * self.epochs:
                loss, _ = batch_loss(model, batch)
                gradients = torch.autograd.grad(loss, trained, materialize_grads=True)
                for tensor, gradient in zip(trained, gradients, strict=True):
                    tensor.data.sub_(gradient, alpha=self.learning_rate)
            return copy_values(live)
