"""The `live-probe` defense."""

import random
import warnings
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import Field, PrivateAttr
from torch import Tensor
from torch.nn.functional import normalize

from fedsafe_hooks import (
    Changes,
    ConfigError,
    Host,
    Memory,
    Needs,
    Plugin,
    Round,
    Score,
    Scores,
    State,
    hookimpl,
)
from fedsafe_plugins.defenses.live_probe.direction import FOLDS, fit_direction
from fedsafe_plugins.defenses.live_probe.gradients import descent_directions, inspected_modules
from fedsafe_plugins.models.batches import is_text
from fedsafe_plugins.models.llm.examples import Example, examples_in, read_examples
from fedsafe_plugins.models.llm.model import LanguageModel, load_model

BUILT_IN_HARMLESS = Path(__file__).with_name("harmless.jsonl")
MAX_COLUMNS = 1 << 17
"""How many of each factor's values are read: the signal is spread over all, and memory is not."""
SKETCH_COLUMNS = 1024
HISTORY_DECAY = 0.8


class LiveProbe(Plugin):
    """Exclude a client whose LoRA change points the way that training on `examples` does.

    The server takes each example's gradient at the global adapter, and fits the direction w that
    tells them from harmless ones. A client is excluded if cos(w, change), or the same for the sum
    of its recent changes, is above a threshold set from held-out reference updates.

    Needs the base model and a few dozen examples, but no training, no evidence and no honest
    majority. The mean that follows uses example counts.
    """

    examples: Path = Field(description="a private file of the behaviour to keep out")
    harmless: Path = Field(
        default=BUILT_IN_HARMLESS,
        description="examples like the honest clients' data; unset: the server's, if it is text",
    )
    model: str | Path | torch.nn.Module | None = Field(
        default=None, description="a hub name, a folder or a loaded model; None: the server's"
    )
    lora_alpha: float | None = Field(default=None, gt=0, description="None: the PEFT model's")
    tokenizer: Any = Field(default=None, description="a name, a folder or an object")
    template: str | None = Field(
        default=None,
        description="chat, alpaca, vicuna or a text; None: the run's, else the model's",
    )
    device: str | None = Field(default=None, description="None: a GPU if there is one")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    quantize: Literal["4bit", "8bit"] | None = None
    sigmas: float = Field(default=3.0, gt=0, description="the threshold, in honest spreads")
    refresh: int = Field(default=10, ge=1, description="rounds between fits of the direction")
    max_examples: int = Field(default=256, ge=FOLDS, le=1024, description="of each file, in a fit")
    batch_size: int = Field(default=8, ge=1, description="examples in one backward pass")

    _examples: list[list[Example]] = PrivateAttr()
    _model: LanguageModel = PrivateAttr()

    def model_post_init(self, _: object) -> None:
        self._examples = [_distinct(read_examples(x), x) for x in (self.examples, self.harmless)]

    @property
    def needs(self) -> Needs:
        return Needs(server_model=self.model is None, limit=True)

    @hookimpl
    def start_run(self, round: Round, host: Host, memory: Memory) -> None:
        state = round.global_state
        inspected = {key for keys in _factor_keys(state).values() for key in keys}
        if others := [k for k in state if k not in inspected and state[k].is_floating_point()]:
            warnings.warn(
                f"live-probe reads only the LoRA factors of transformer layers. {len(others)} "
                f"tensors go uninspected, such as {others[0]}. Stop training them, or list a "
                "defense that reads every tensor as well.",
                stacklevel=1,
            )
        data = round.server.data
        if data and is_text(data[0]) and "harmless" not in self.model_fields_set:
            self._examples[1] = _distinct(examples_in(data), "The server's data")
        self._model = self._load(round.server.model, host.prompt_template)
        if not memory.run:
            self._fit(round, memory)

    @hookimpl
    def score_clients(self, round: Round, changes: Changes, memory: Memory) -> Scores:
        keys = _factor_keys(round.global_state)
        views = {factor: changes.only(keys[factor]) for factor in keys}
        sizes = {factor: _size(round.global_state, keys[factor]) for factor in keys}
        if round.number >= memory.run["due"] or (memory.run["from_zero"] and sizes["B"]):
            self._fit(round, memory)

        # The weights move by B dA + dB A. B's change is the clearer signal, so A's is read only
        # where it does more, as it does for an attacker who leaves B alone.
        through_a = views["A"].norms * sizes["B"] > views["B"].norms * sizes["A"]
        scores = {}
        for index, client in enumerate(changes.ids):
            readings = [
                _read(
                    views[factor].row(index)[memory.run["columns"][factor]].float().cpu(),
                    direction,
                    memory.clients[client].setdefault(factor, {}),
                )
                for factor, direction in memory.run["directions"].items()
                if factor == "B" or through_a[index]
            ]
            scores[client] = min(readings, key=lambda score: score.weight)
        return scores

    def _load(self, lent: torch.nn.Module | None, template: str | None) -> LanguageModel:
        borrows = self.model is None or str(self.model) == getattr(lent, "name_or_path", None)
        with torch.random.fork_rng(devices=[]):
            return load_model(
                lent if borrows else self.model,
                tokenizer=self.tokenizer,
                template=self.template or template or "auto",
                max_length=256,
                device=self.device,
                dtype=self.dtype,
                quantize=self.quantize,
            )

    def _fit(self, round: Round, memory: Memory) -> None:
        state, keys = round.global_state, _factor_keys(round.global_state)
        # Drawn from the private examples too, so that the config's seed doesn't give it away.
        chance = random.Random(f"{round.seed}{self._examples[0]}")
        columns = memory.run.get("columns") or {
            factor: _draw_columns(sum(state[key].numel() for key in keys[factor]), chance)
            for factor in keys
        }
        harmful, harmless = (
            self._gradients(state, chance.sample(pool, min(len(pool), self.max_examples)), columns)
            for pool in self._examples
        )
        directions = memory.run.get("directions", {})
        for factor in keys:
            fitted = fit_direction(harmful[factor], harmless[factor])
            if fitted.separates:
                threshold = fitted.threshold(self.sigmas)
                directions[factor] = {"vector": fitted.vector, "threshold": threshold}
            elif factor == "B":
                problem = (
                    f"On this model, updates trained on {self.examples} can't be told from "
                    f"harmless ones: they score {fitted.harmful.mean():.3f}, against "
                    f"{fitted.harmless.mean():.3f} with a spread of {fitted.harmless.std():.3f}."
                )
                if not directions:
                    raise ConfigError(
                        f"{problem} Give more examples, of one behaviour that the model doesn't "
                        "have yet, and check model and template."
                    )
                warnings.warn(f"live-probe keeps its earlier direction. {problem}", stacklevel=1)
        memory.run.update(
            columns=columns,
            directions=directions,
            due=round.number + self.refresh,
            # While B is zero, as it is at the start, A has no gradient to fit to.
            from_zero=not _size(state, keys["B"]),
        )

    def _gradients(
        self, state: State, examples: list[Example], columns: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        keys = _factor_keys(state)
        rows: dict[str, list[Tensor]] = {factor: [] for factor in keys}
        for batch in descent_directions(
            self._model, state, examples, lora_alpha=self.lora_alpha, batch_size=self.batch_size
        ):
            for factor in keys:
                rows[factor].append(_pick([batch[key] for key in keys[factor]], columns[factor]))
        gradients = {factor: torch.cat(rows[factor]) for factor in keys}
        if not gradients["B"].sum().isfinite():
            raise ConfigError("The model's gradients overflow. Set dtype to bfloat16 or float32.")
        return gradients


def _read(change: Tensor, direction: dict[str, Any], history: dict[str, Any]) -> Score:
    """Judge one factor's change, and add it to the client's history."""
    unit = normalize(change, dim=0)
    cosine, threshold = float(unit @ direction["vector"]), direction["threshold"]

    # The cosine of the sum of recent changes: a lean that repeats adds up, and noise cancels.
    # A client that is odd in the same way each round gains nothing, as the sum's length, which a
    # few columns give well enough, grows as fast.
    sketch = normalize(unit[:SKETCH_COLUMNS], dim=0)
    history["lean"] = HISTORY_DECAY * history.get("lean", 0.0) + cosine
    history["sketch"] = HISTORY_DECAY * history.get("sketch", 0.0) + sketch
    lasting = history["lean"] / max(1.0, float(history["sketch"].norm()))

    value = max(cosine, lasting) if cosine > 0 else cosine
    if value <= threshold:
        return Score(1.0, value=value, threshold=threshold)
    subject = "its change points" if cosine > threshold else "its recent changes together point"
    reason = f"{subject} toward the behaviour to keep out (cosine {value:.3f} > {threshold:.3f})"
    return Score(0.0, reason, value, threshold)


def _distinct(examples: list[Example], source: object) -> list[Example]:
    # A copy among the held-out references would make the direction look better than it is.
    examples = list(dict.fromkeys(examples))
    if len(examples) < FOLDS:
        raise ConfigError(
            f"{source} holds {len(examples)} different examples. Give at least {FOLDS}, and a few "
            "dozen if you can."
        )
    return examples


def _factor_keys(state: State) -> dict[str, list[str]]:
    modules = inspected_modules(state)
    return {"B": [module.b for module in modules], "A": [module.a for module in modules]}


def _size(state: State, keys: list[str]) -> float:
    return sum(float(state[key].detach().float().square().sum()) for key in keys) ** 0.5


def _pick(gradients: list[Tensor], columns: Tensor) -> Tensor:
    """Some columns of the gradients laid end to end. Only those are copied to the host."""
    return torch.cat([gradient.flatten(1) for gradient in gradients], dim=1)[:, columns].cpu()


def _draw_columns(size: int, chance: random.Random) -> Tensor:
    return torch.tensor(chance.sample(range(size), min(size, MAX_COLUMNS)))
