"""LoRA-Probe: logistic regression on the direction of the change in LoRA's B matrices."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fedsafe_hooks import ConfigError, FedSafeError, State
from fedsafe_plugins.defenses.safe_fedllm.features import feature_keys, features, sketch, unit
from fedsafe_plugins.defenses.safe_fedllm.fit.regression import fit_logistic
from fedsafe_plugins.models.llm.lora import by_plain_key, factor_of, layer_of, no_lora, plain_keys
from fedsafe_plugins.storage.codec import read_file, write_file

FORMAT = "LoRA probe"
VERSION = 1
THRESHOLD = 0.8
# Another seed lies 1.41 lengths from the probe's start; a run that began there, much nearer.
MAX_DRIFT = 0.5
_RETRAIN = "Make a probe for this set-up with `fedsafe probe train`."


@dataclass(frozen=True, eq=False, repr=False)
class LoraProbe:
    """s = sigmoid(a . x / |x| + c), where x is the change in the B matrices (Eqs. 1 to 4).

    It holds only for the base model and the LoRA initialisation that it was trained on, and
    carries that initialisation. Keep the file from clients: with it they can evade it.
    """

    initial_state: dict[str, Tensor]
    """The LoRA factors that training starts from, by plain key."""
    keys: list[str]
    """The matrices that it reads, in order."""
    weights: Tensor
    bias: float
    backbone: dict[str, Tensor] = field(default_factory=dict)
    """The base model's fingerprint, where it is known."""
    about: dict[str, Any] = field(default_factory=dict)
    """How it was trained and how it did, as JSON values."""

    @classmethod
    def fit(
        cls,
        initial_state: State,
        changes: Iterable[State],
        labels: Iterable[int],
        *,
        layers: Iterable[int] | None = None,
    ) -> LoraProbe:
        """Train on state-dict differences, labelled 1 if malicious and 0 if benign.

        It reads every layer unless given `layers`. The paper reads `[0]`.
        """
        keys = feature_keys(initial_state, layers)
        start = by_plain_key(initial_state)
        rows = [features(_matrices(change, keys, start)) for change in changes]
        return cls.from_features(initial_state, keys, rows, list(labels))

    @classmethod
    def from_features(
        cls, initial_state: State, keys: list[str], rows: Sequence[Tensor], labels: Sequence[int]
    ) -> LoraProbe:
        """Like `fit`, for changes that are already reduced to the features of `keys`."""
        start = {
            key: tensor.detach().to("cpu", copy=True)
            for key, tensor in _factors(initial_state).items()
        }
        return cls(start, keys, *fit_logistic(rows, labels))

    def score(self, change: State) -> float:
        """The probability that a state-dict difference is malicious."""
        return self.score_rows(self.features(change)).item()

    def features(self, change: State) -> Tensor:
        """Eq. 2: the vector that the probe reads in a state-dict difference."""
        return features(_matrices(change, self.keys, self.initial_state), len(self.weights))

    def score_rows(self, rows: Tensor) -> Tensor:
        """Eq. 4 for each row of features, or of sketches of features."""
        weights = sketch(self.weights.double(), rows.shape[-1])
        return torch.sigmoid(unit(rows) @ weights + self.bias)

    def install(self, state: State) -> dict[str, Tensor]:
        """Return `state` with the probe's LoRA initialisation, under the same keys and dtypes."""
        self.check_layout(state)
        spelled = plain_keys(state)
        factors = {
            spelled[key]: tensor.to(state[spelled[key]], copy=True)
            for key, tensor in self.initial_state.items()
        }
        return {**state, **factors}

    def check_layout(self, state: State) -> None:
        """Refuse an adapter with other modules or shapes."""
        factors = _factors(state)
        if not factors:
            raise no_lora(state)
        if odd := sorted(factors.keys() ^ self.initial_state.keys()):
            owner = "run" if odd[0] in factors else "probe"
            raise ConfigError(
                f"The probe is for other LoRA modules: only the {owner} has {odd[0]!r}. {_RETRAIN}"
            )
        _matrices(factors, list(factors), self.initial_state)

    def check_start(self, state: State) -> None:
        """Refuse an adapter that doesn't descend from the probe's initialisation."""
        self.check_layout(state)
        factors = _factors(state)
        distance = length = 0.0
        for key, start in self.initial_state.items():
            if start.any():
                distance += (factors[key].detach().cpu().double() - start).square().sum().item()
                length += start.double().square().sum().item()
        if distance > MAX_DRIFT**2 * length:
            raise ConfigError(
                "This run started from another LoRA initialisation than the probe, which would "
                "call everybody benign. Start from LoraProbe.load(path).install(state), or give "
                "`fedsafe probe train --start` the adapter that the run starts from."
            )

    def uninspected(self, state: State) -> list[str]:
        """The keys of a shared state that the probe doesn't read, apart from A matrices."""
        read = set(self.keys)
        return [
            key
            for plain, key in plain_keys(state).items()
            if plain not in read and factor_of(plain) != "A" and state[key].is_floating_point()
        ]

    def summary(self) -> dict[str, Any]:
        """What it fits, what it reads and how it was made, as JSON values. No weights."""
        modules = [key.rpartition("lora_")[0].rstrip(".") for key in self.initial_state]
        layers = sorted({layer for key in self.keys if (layer := layer_of(key)) is not None})
        everything = self.keys == feature_keys(self.initial_state)
        about = dict(self.about)
        unread = about.pop("uninspected", self.uninspected(self.initial_state))
        return {
            "target_modules": sorted({module.rpartition(".")[2] for module in modules}),
            "rank": sorted({self.initial_state[key].shape[-1] for key in self.keys}),
            "layers_read": "all" if everything else layers,
            "features": len(self.weights),
            "uninspected": ["the A matrices", *unread],
            **about,
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file, atomically."""
        write_file(path, FORMAT, VERSION, vars(self))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> LoraProbe:
        """Read what `save` wrote."""
        values = read_file(path, FORMAT, VERSION)
        try:
            probe = cls(**{name: values[name] for name in cls.__dataclass_fields__})
            intact = 0 <= probe.score(probe.initial_state) <= 1
        except (AttributeError, KeyError, TypeError, ValueError, RuntimeError, IndexError):
            intact = False
        if not intact:
            raise FedSafeError(f"The probe {path} is damaged. Use an intact copy.")
        return probe


def _factors(state: State) -> dict[str, Tensor]:
    return {key: tensor for key, tensor in by_plain_key(state).items() if factor_of(key)}


def _matrices(state: State, keys: Sequence[str], start: State) -> list[Tensor]:
    """The tensors of `state` under some plain keys, checked against the shapes in `start`."""
    tensors = by_plain_key(state)
    for key in keys:
        if key not in tensors:
            raise ConfigError(f"The probe reads {key!r}, which this adapter lacks. {_RETRAIN}")
        if tensors[key].shape != start[key].shape:
            raise ConfigError(
                f"The probe is for another model or LoRA rank: {key!r} has shape "
                f"{tuple(tensors[key].shape)} here, and {tuple(start[key].shape)} there. {_RETRAIN}"
            )
    return [tensors[key] for key in keys]
