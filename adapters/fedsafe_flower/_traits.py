"""What a strategy does with replies, and what it keeps from round to round."""

from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import torch
from flwr.common import ndarrays_to_parameters

from fedsafe_flower._records import record_of
from fedsafe_plugins import ConfigError, Host, State, Toolkit, Values, map_leaves

# Flower's classes whose aggregation is a weighted mean, then perhaps a server step.
AVERAGING = {"FedAvg", "FedAvgM", "FedAdagrad", "FedAdam", "FedYogi", "FaultTolerantFedAvg"}
CENTRAL_DP = ("DifferentialPrivacy*", "DPFedAvg*")
KEPT = {
    "FedAvgM": ("momentum_vector",),
    "FedOpt": ("m_t", "v_t", "current_weights"),
    "*Adaptive*": ("clipping_norm", "clip_norm"),
}


def is_a(thing: object, *patterns: str) -> bool:
    """Whether it is of a Flower class with such a name, in whichever API and release."""
    names = [kind.__name__ for kind in type(thing).__mro__ if kind.__module__.startswith("flwr.")]
    return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)


class Traits:
    """A strategy's traits, read before `defend` shadows its methods."""

    def __init__(self, strategy: Any, api: str, aggregate: str) -> None:
        # Flower's wrappers keep what they wrap in `strategy`.
        self.layers = [strategy]
        while hasattr(inner := getattr(self.layers[-1], "strategy", None), aggregate):
            self.layers.append(inner)
        for layer in self.layers:
            name = type(layer).__name__
            if "fedsafe_guard" in vars(layer):
                raise ConfigError(f"{name} is already defended. List every defense in one config.")
            if is_a(layer, *KEPT) and not _kept(layer):
                raise ConfigError(f"This Flower hides the state of {name}. Install a tested one.")
        self.core = self.layers[-1]
        self.setup = {"strategy": [api, *(type(layer).__name__ for layer in self.layers)]}
        self._name = f"Flower's {type(strategy).__name__} ({api})"
        self._owners = _owners(strategy, aggregate)
        self.only_averages = self._owners == {"FedAvg"}
        # The Message API's FedAvg and its heirs raise unless all replies have the same keys.
        self._same_metrics = aggregate == "aggregate_train" and is_a(self.core, "FedAvg")
        self.counts_evaluations = "user" not in _owners(self.core, "aggregate_evaluate")

    @property
    def count_key(self) -> str:
        """The metric by which the Message API weighs a reply."""
        return getattr(self.core, "weighted_by_key", "num-examples")

    def host(self, ask_clients: Any) -> Host:
        """What the guard must know of this strategy."""
        problems = [
            f"{type(layer).__name__} exchanges trees or raw bytes, and only numeric arrays can be "
            "judged. Use a strategy over NumPy or torch arrays, or run this one undefended."
            for layer in self.layers
            if is_a(layer, "FedXgb*", "FedAvgAndroid")
        ]
        return Host(
            self._name,
            own_rule=not self._owners <= AVERAGING,
            repeatable_step=self._owners <= AVERAGING,
            central_dp=any(is_a(layer, *CENTRAL_DP) for layer in self.layers),
            ask_clients=ask_clients,
            problems=tuple(problems),
        )

    def toolkit(self) -> Toolkit:
        """How a session reaches the strategy's state."""
        return Toolkit(self._set_model, self._get_state, self._set_state, self._same_metrics)

    def _set_model(self, state: State) -> None:
        """Server optimisers keep their own copy of the model."""
        if is_a(self.core, "FedAvgM") and hasattr(self.core, "current_arrays"):
            self.core.current_arrays = record_of(state)
        elif is_a(self.core, "FedAvgM"):
            self.core.initial_parameters = ndarrays_to_parameters(_arrays(list(state.values())))
        elif is_a(self.core, "FedOpt") and hasattr(self.core, "current_arrays"):
            self.core.current_arrays = dict(zip(state, _arrays(list(state.values())), strict=True))
        elif "current_weights" in _kept(self.core):
            self.core.current_weights = _arrays(list(state.values()))

    def _get_state(self) -> Values:
        def as_tensor(x: Any) -> Any:
            return torch.tensor(np.asarray(x)) if isinstance(x, np.ndarray | np.generic) else x

        kept = [{name: getattr(layer, name) for name in _kept(layer)} for layer in self.layers]
        return {"strategy": map_leaves(as_tensor, kept)}

    def _set_state(self, saved: Values) -> None:
        for layer, values in zip(self.layers, saved["strategy"], strict=True):
            if getattr(layer, "accountant", None):
                raise ConfigError(
                    "A resumed run would begin its privacy accounting at zero, and understate what "
                    "was spent. Start afresh, with start_from set to a model of the earlier run."
                )
            vars(layer).update(_arrays(values))


def _kept(layer: Any) -> list[str]:
    names = [name for kind in KEPT if is_a(layer, kind) for name in KEPT[kind]]
    return [name for name in names if hasattr(layer, name)]


def _arrays(tree: Any) -> Any:
    return map_leaves(lambda x: x.numpy().copy() if isinstance(x, torch.Tensor) else x, tree)


def _owners(strategy: object, method: str) -> set[str]:
    """Who has a hand in a method: Flower's classes by name, and "user" for anybody else."""
    kinds = [kind for kind in type(strategy).__mro__ if method in vars(kind)]
    names = {kind.__name__ if kind.__module__.startswith("flwr.") else "user" for kind in kinds}
    return (names | {"user"} if method in vars(strategy) else names) - {"Strategy"}
