"""A defense that asks the operator's own evaluation, and so needs no majority."""

import math
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from pydantic import Field, ImportString
from torch import Tensor

from fedsafe_hooks import (
    Changes,
    ConfigError,
    Memory,
    Needs,
    Plugin,
    Review,
    Round,
    Score,
    SkipRound,
    State,
    hookimpl,
)
from fedsafe_plugins.models.borrowing import holding
from fedsafe_plugins.models.losses import mean_loss
from fedsafe_plugins.storage.codec import copy_values
from fedsafe_plugins.storage.model_files import write_model


class ValidationGate(Plugin):
    """Reject a round that makes the model markedly worse, and find the clients who caused it.

    A model passes if its loss is at most the best so far plus a margin, `tolerance` times the
    larger of that loss and all progress made. If the aggregate fails, clients are ranked by the
    harm that their own part of it does alone, and left out in that order until the rest pass. If
    none do, the round is skipped. If only the server's step fails, the aggregate is broadcast.
    Works with two clients.
    """

    evaluate: ImportString[Callable[[dict[str, Tensor]], Any]] | None = Field(
        default=None, description="from a state to its loss; None: the loss on the server's data"
    )
    higher_is_better: bool = Field(default=False, description="it returns a score, not a loss")
    tolerance: float = Field(default=0.1, ge=0, description="the margin, as a share")
    keep: int = Field(default=5, ge=0, description="good models to keep in output_dir")

    def model_post_init(self, _: object) -> None:
        if self.higher_is_better and not self.evaluate:
            raise ConfigError("higher_is_better describes `evaluate`. Set both, or neither.")

    @property
    def needs(self) -> Needs:
        return Needs(server_model=not self.evaluate, server_data=not self.evaluate)

    @hookimpl
    def post_aggregate(
        self,
        round: Round,
        state: State,
        changes: Changes,
        weights: Tensor,
        aggregate_without: Callable[[Collection[str]], State | None],
        memory: Memory,
    ) -> Review:
        now = self._loss(round, round.global_state)
        limit = self._limit(round, now, memory.run)
        aggregate = aggregate_without(()) or state
        if (after := self._loss(round, aggregate)) <= limit:
            scores = dict.fromkeys(changes.ids, self._score(1, "", after, limit))
            if _equal(state, aggregate) or (stepped := self._loss(round, state)) <= limit:
                return Review(scores)
            # To skip would stall the run, since the optimiser would take the same step again.
            reason = f"the server's step gave {self._shown(stepped)}, so the aggregate is used"
            return Review(scores, {key: aggregate.get(key, x) for key, x in state.items()}, reason)

        alone = {
            id_: self._loss(round, changes.layout.apply(changes.weighted_sum(part), aggregate))
            for id_, part in zip(changes.ids, weights.diag(), strict=True)
        }
        ranked = sorted(alone, key=lambda id_: -alone[id_])
        worst = (ranked[:count] for count in range(1, len(ranked)))
        culprits = next((x for x in worst if self._loss(round, aggregate_without(x)) <= limit), [])
        # With no rest that passes, only harm far beyond the mildest client's is anybody's fault.
        plain = limit + 2 * max(0, min(alone.values()) - now)
        reason = f"the round took the evaluation from {self._shown(now)} to {self._shown(after)}"
        scores = {
            id_: self._score(0, f"{reason}; its part alone gives {self._shown(loss)}", loss, limit)
            if (id_ in culprits if culprits else loss > plain)
            else self._score(1, "", loss, limit)
            for id_, loss in alone.items()
        }
        if not culprits:
            raise SkipRound(reason, scores)
        return Review(scores)

    def _limit(self, round: Round, now: float, run: dict[str, Any]) -> float:
        """The highest loss that passes. A global model within the margin is kept as a good one."""
        if "first" not in run and math.isinf(now):
            raise ConfigError("the initial model evaluates to NaN or infinity. Check `evaluate`.")
        run["best"] = best = min(run.get("best", now), now)
        margin = self.tolerance * max(abs(best), run.setdefault("first", now) - best)
        if now <= best + margin and round.output_dir:
            self._keep(round.output_dir / "good-models", round.number - 1, round.global_state)
        # If the model is past the margin already, any round that does no harm may pass.
        return max(best + margin, now if math.isfinite(now) else best)

    def _loss(self, round: Round, state: State | None) -> float:
        if state is None:
            return math.inf
        if self.evaluate:
            # A shuffling loader would shift the training of a simulation in this process.
            with torch.random.fork_rng(devices=[]):
                result = self.evaluate(copy_values(dict(state)))
        else:
            assert round.server.model is not None, "the guard checks Needs.server_model"
            with holding(round.server.model, state):
                result = mean_loss(round.server.model, round.server.data)
        try:
            loss = self._signed(float(result))
        except (TypeError, ValueError, RuntimeError):
            raise ConfigError(f"evaluate must return one number, not a {type(result)}.") from None
        return loss if math.isfinite(loss) else math.inf

    def _signed(self, value: float) -> float:
        return -value if self.higher_is_better else value

    def _shown(self, loss: float) -> str:
        return f"{self._signed(loss):.4g}"

    def _score(self, weight: float, reason: str, loss: float, limit: float) -> Score:
        return Score(weight, reason, self._signed(loss), self._signed(limit))

    def _keep(self, folder: Path, rounds: int, state: State) -> None:
        if self.keep:
            write_model(folder / f"round-{rounds:06}.safetensors", state)
            for path in sorted(folder.glob("round-*.safetensors"))[: -self.keep]:
                path.unlink()


def _equal(state: State, other: State) -> bool:
    return all(
        x is other.get(key) or (key in other and x.equal(other[key])) for key, x in state.items()
    )
