"""A defense that asks the operator's own evaluation, and so needs no majority."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from pydantic import Field, ImportString
from torch import Tensor

from fedsafe_hooks import (
    Changes,
    ConfigError,
    Memory,
    Plugin,
    Round,
    Score,
    Scores,
    SkipRound,
    State,
    hookimpl,
)
from fedsafe_plugins.engine.screening import capped_counts
from fedsafe_plugins.storage.model_files import write_model


class ValidationGate(Plugin):
    """Reject a round that makes the model markedly worse, and find the clients who caused it.

    The mean passes if its loss is at most the best so far plus a margin, `tolerance` times the
    larger of that loss and all progress made. If it fails, clients are ranked by the harm that
    their own part of the mean does alone, and left out in that order until the rest pass. If
    none do, the round is skipped. Works with two clients, and uses example counts.
    """

    evaluate: ImportString[Callable[[dict[str, Tensor]], Any]] = Field(
        description="a function from a state to its loss, or module:name"
    )
    higher_is_better: bool = Field(default=False, description="it returns a score, not a loss")
    tolerance: float = Field(default=0.1, ge=0, description="the margin, as a share")
    keep: int = Field(default=5, ge=0, description="good models to keep in output_dir")

    @hookimpl
    def score_clients(self, round: Round, changes: Changes, memory: Memory) -> Scores | None:
        layout, run = changes.layout, memory.run
        counts = capped_counts([update.num_examples for update in changes.updates], 3)
        shares = torch.tensor(counts, dtype=torch.float64) / sum(counts)

        def loss_after(weights: Tensor) -> float:
            return self._loss(layout.apply(changes.weighted_sum(weights), round.global_state))

        now = loss_after(0 * shares)
        if "first" not in run and math.isinf(now):
            raise ConfigError("evaluate gives NaN or infinity for the initial model. Mend it.")
        run["best"] = best = min(run.get("best", now), now)
        margin = self.tolerance * max(abs(best), run.setdefault("first", now) - best)
        if now <= best + margin and round.output_dir:
            self._keep(round.output_dir / "good-models", round.number - 1, round.global_state)
        # If the server's own step went past the margin, any round that does no harm may pass.
        limit = max(best + margin, now if math.isfinite(now) else best)
        if (after := loss_after(shares)) <= limit:
            return dict.fromkeys(changes.ids, self._score(1, "", after, limit))

        alone = [loss_after(part) for part in shares.diag()]
        reason = f"the round took the evaluation from {self._shown(now)} to {self._shown(after)}"
        weights, passes = shares.clone(), False
        for i in sorted(range(len(changes)), key=lambda i: -alone[i])[:-1]:
            weights[i] = 0
            if passes := loss_after(weights / weights.sum()) <= limit:
                break
        # With no rest that passes, only harm far beyond the mildest client's is anybody's fault.
        plain = limit + 2 * max(0, min(alone) - now)
        scores = {
            id_: self._score(0, f"{reason}; its part alone gives {self._shown(loss)}", loss, limit)
            if (weight == 0 if passes else loss > plain)
            else self._score(1, "", loss, limit)
            for id_, loss, weight in zip(changes.ids, alone, weights.tolist(), strict=True)
        }
        if not passes:
            raise SkipRound(reason, scores)
        return scores

    def _loss(self, state: dict[str, Tensor]) -> float:
        # A shuffling loader would shift the training of a simulation in this process.
        with torch.random.fork_rng(devices=[]):
            result = self.evaluate(state)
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
