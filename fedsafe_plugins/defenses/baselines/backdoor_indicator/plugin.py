"""The BackdoorIndicator plugin."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from pydantic import Field, ImportString, PrivateAttr
from torch import Tensor, nn

from fedsafe_hooks import (
    Changes,
    ConfigError,
    Memory,
    Needs,
    Plugin,
    Review,
    Round,
    Score,
    Scores,
    State,
    hookimpl,
)
from fedsafe_plugins.defenses.baselines.backdoor_indicator.indicator import Indicator, logits_of
from fedsafe_plugins.defenses.baselines.backdoor_indicator.inputs import (
    Entries,
    first_inputs,
    for_model,
    rows,
    scrambled,
)
from fedsafe_plugins.models.batches import is_text, run, split
from fedsafe_plugins.models.borrowing import holding

_USUAL_SIZE = 200
_USUAL_PER_CLASS = 8
_FEWEST_PER_CLASS = 4
_MOST_EXAMPLES = 256
_NO_CLASSIFIER = "it works only for a classifier, and {}. List another defense."


class BackdoorIndicator(Plugin):
    """Teach the model arbitrary labels on unrelated inputs, and exclude clients that keep them.

    Before each broadcast, the server trains the model w on out-of-distribution inputs with evenly
    spread random labels, the indicator. Its loss is the cross-entropy plus `penalty` / 2 x
    |w - w_0|. Honest training wears this away. Training a backdoor preserves it for the target
    class, since triggered inputs are out of distribution too. A client is excluded if its model's
    best accuracy on one label reaches `threshold`, under the indicator's own BatchNorm statistics.
    The model is broadcast with its usual statistics. Only shared parameters that aren't frozen
    are trained. It needs a classifier, and every model that it broadcasts holds the indicator.

    The authors train 800 real images for a fixed number of epochs of SGD. Here Adam takes all
    inputs as one batch and stops at `goal`, because small models never forget a fully learned
    indicator. Without `inputs`, each feature is drawn by itself from its values in the server's
    examples. Nobody is judged, and the verdicts say why, in round 1, if the model that was sent
    lacks the indicator (as in monitor mode), or if over half the replies keep it. The authors'
    code would exclude those replies, so this variant needs an honest majority and theirs doesn't.

    Paper: Li and Dai, BackdoorIndicator: Leveraging OOD Data for Proactive Backdoor Detection in
    Federated Learning, USENIX Security 2024.
    """

    inputs: ImportString[Any] = Field(
        default=None,
        description="out-of-distribution inputs, as a tensor, batches or a function that returns "
        "them; None: made from the server's examples",
    )
    threshold: float = Field(
        default=0.85, gt=0, le=1, description="the accuracy on one label that excludes a client"
    )
    size: int | None = Field(
        default=None, ge=8, description="inputs to use; None: 200, or 8 per class if that is more"
    )
    steps: int = Field(default=30, ge=1, description="the most training steps per round")
    learning_rate: float = Field(default=0.003, gt=0, description="of the server's Adam")
    penalty: float = Field(default=0.1, ge=0, description="mu: the cost of moving the model")
    goal: float = Field(
        default=0.2,
        gt=0,
        le=1,
        description="the accuracy to train to, from chance (0) to perfect (1)",
    )
    _read: dict[int, Entries] = PrivateAttr(default_factory=dict)

    @property
    def needs(self) -> Needs:
        return Needs(server_model=True, server_data=self.inputs is None)

    @hookimpl
    def start_run(self, round: Round) -> None:
        with holding(_model(round), round.global_state, round.seed) as live:
            _check_classifier(round, self._source(round, 2))
            if not _trainable(round, live):
                raise ConfigError(
                    "none of the shared tensors can be trained in the server's model. Lend a "
                    "model in which the parameters that clients train have requires_grad set."
                )
            self._indicator(round, round.seed)

    @hookimpl
    def score_clients(self, round: Round, changes: Changes, memory: Memory) -> Scores:
        if "seed" not in memory.run:
            return _not_judged(changes, "no indicator has been planted yet")
        with holding(_model(round), round.global_state, round.seed) as live:
            indicator = self._indicator(round, memory.run["seed"])
            learned = float(indicator.accuracies(memory.run["statistics"]).mean())
            if learned < indicator.above_chance(self.goal / 2):
                return _not_judged(
                    changes,
                    f"the model that was sent knows only {learned:.0%} of the indicator. Raise "
                    "`steps` if this goes on, unless the guard is in monitor mode",
                )
            best = []
            for update in changes.updates:
                for key in round.layout.keys:
                    live[key].data.copy_(update.state[key])
                accuracy, label = indicator.accuracies(memory.run["statistics"]).max(dim=0)
                best.append((float(accuracy), int(label)))
        keeping = sum(accuracy >= self.threshold for accuracy, _ in best)
        if 2 * keeping > len(changes):
            why = f"the indicator outlasted the training of {keeping} of {len(changes)} clients"
            return {
                id_: Score(1, f"it was not judged, because {why}", accuracy, self.threshold)
                for id_, (accuracy, _) in zip(changes.ids, best, strict=True)
            }
        return {id_: self._score(*x) for id_, x in zip(changes.ids, best, strict=True)}

    @hookimpl
    def post_aggregate(self, round: Round, state: State, memory: Memory) -> Review:
        seed = memory.run.get("seed", round.seed)
        with holding(_model(round), state, round.seed) as live:
            indicator, trained = self._indicator(round, seed), _trainable(round, live)
            statistics = indicator.plant(
                list(dict.fromkeys(trained.values())),
                self.steps,
                self.learning_rate,
                self.penalty,
                indicator.above_chance(self.goal),
            )
            learned = float(indicator.accuracies(statistics).mean())
            planted = {key: x.detach().to(state[key], copy=True) for key, x in trained.items()}
        if not all(x.isfinite().all() for x in (*planted.values(), *statistics.values())):
            reason = "planting the indicator overflowed, so the model is sent without it"
            return Review(state=dict(state), reason=reason)
        memory.run.update(seed=seed, statistics=statistics)
        reason = f"the indicator was planted, and the model knows {learned:.0%} of it"
        return Review(state={**state, **planted}, reason=reason)

    def _score(self, accuracy: float, label: int) -> Score:
        if accuracy < self.threshold:
            return Score(1, "", accuracy, self.threshold)
        reason = (
            f"its model still gets {accuracy:.0%} of the indicator's inputs for class {label} "
            "right, as a model with a backdoor to that class would"
        )
        return Score(0, reason, accuracy, self.threshold)

    def _indicator(self, round: Round, seed: int) -> Indicator:
        """The same task in every round. It is made again from its seed, to keep memory small."""
        model, generator = _model(round), torch.Generator().manual_seed(seed)
        like = next(x for x in model.parameters() if x.is_floating_point())
        with torch.no_grad():
            classes = logits_of(model, for_model(self._source(round, 2), like)).shape[1]
        size = self.size or max(_USUAL_SIZE, _USUAL_PER_CLASS * classes)
        if self.inputs is None:
            entries = scrambled(self._source(round, _MOST_EXAMPLES), size, generator)
        else:
            entries = self._source(round, size)
        if rows(entries) < (fewest := max(self.size or 0, _FEWEST_PER_CLASS * classes)):
            raise ConfigError(
                f"the indicator has {rows(entries)} inputs and needs {fewest}. Give at least "
                f"{_FEWEST_PER_CLASS} per class, both in `size` and in `inputs`."
            )
        labels = torch.randperm(rows(entries), generator=generator) % classes
        return Indicator(model, for_model(entries, like), labels.to(like.device), classes)

    def _source(self, round: Round, most: int) -> Entries:
        """The first of the operator's inputs, or else of the server's examples."""
        if self.inputs is None:
            if is_text(round.server.data[0]):
                raise ConfigError(_NO_CLASSIFIER.format("the server's data is plain text"))
            return first_inputs(round.server.data, most)
        if most not in self._read:
            self._read[most] = _read_inputs(self.inputs, most)
        return self._read[most]


def _read_inputs(source: Any, most: int) -> Entries:
    if isinstance(source, Iterator):
        raise ConfigError(
            "`inputs` is an iterator, which can be read only once. Give a list, or the function "
            "that makes the iterator."
        )
    try:
        # Seeded, so that a shuffling loader gives a resumed run the same inputs.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return first_inputs(source() if callable(source) else source, most)
    except Exception as error:
        raise ConfigError(
            f"`inputs` can't be read ({error}). Give a tensor with one row per input, batches as "
            "a DataLoader makes them, or a function that returns either."
        ) from error


def _check_classifier(round: Round, sample: Entries) -> None:
    model = _model(round)
    try:
        with torch.no_grad():
            like = next(x for x in model.parameters() if x.is_floating_point())
            output = run(model, for_model(sample, like))
    except Exception as error:
        raise ConfigError(
            f"the model fails on the indicator's inputs ({error}). Set `inputs` to inputs of the "
            "same shape and type as the clients' examples."
        ) from error
    output = getattr(output, "logits", output)
    if not isinstance(output, Tensor) or output.ndim > 2 or output.shape[:1] != (rows(sample),):
        raise ConfigError(
            _NO_CLASSIFIER.format("the model doesn't give one row of logits per input")
        )
    width = output[0].numel()
    if width == 1 and not round.server.data:
        raise ConfigError(
            "the model has one output, and only labels can show that it is a classifier. "
            "Set server: {data: my_app.task:clean_batches}."
        )
    for batch in (x for x in round.server.data if not is_text(x)):
        labels = split(batch, torch.device("cpu"))[1].double()
        indices = labels.round().clamp(0, max(1, width - 1))
        if labels.shape[1:].numel() > 1 or not labels.equal(indices):
            raise ConfigError(_NO_CLASSIFIER.format("the server's labels are not class indices"))


def _model(round: Round) -> nn.Module:
    assert round.server.model is not None, "the guard checks Needs.server_model"
    return round.server.model


def _trainable(round: Round, live: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The parameters that are shared, judged and not frozen."""
    return {key: live[key] for key in round.layout.keys if live[key].requires_grad}


def _not_judged(changes: Changes, why: str) -> Scores:
    return dict.fromkeys(changes.ids, Score(1, f"it was not judged, because {why}"))
