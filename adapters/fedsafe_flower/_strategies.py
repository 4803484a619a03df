"""What a strategy does with replies, which decides what it can be handed."""

from typing import Any

from fedsafe_flower._seams import is_a
from fedsafe_plugins import ConfigError, Guard

# Flower's classes whose aggregation is a weighted mean, then perhaps a server step.
AVERAGING = {"FedAvg", "FedAvgM", "FedAdagrad", "FedAdam", "FedYogi", "FaultTolerantFedAvg"}
CENTRAL_DP = ("DifferentialPrivacy*", "DPFedAvg*")
RAW_BYTES = ("FedXgb*", "FedAvgAndroid")


class Traits:
    """A strategy's traits, read before its methods are shadowed."""

    def __init__(self, strategy: Any, aggregate: str) -> None:
        # Flower's wrappers keep what they wrap in `strategy`.
        self.layers = [strategy]
        while hasattr(inner := getattr(self.layers[-1], "strategy", None), aggregate):
            self.layers.append(inner)
        self.core = self.layers[-1]
        self.private = any(is_a(layer, *CENTRAL_DP) for layer in self.layers)
        owners = _owners(strategy, aggregate)
        self.averages = owners <= AVERAGING
        self.only_averages = owners == {"FedAvg"}
        # The Message API's FedAvg and its heirs raise unless all replies have the same keys.
        self.same_keys = aggregate == "aggregate_train" and is_a(self.core, "FedAvg")
        self.counts_evaluations = "user" not in _owners(self.core, "aggregate_evaluate")

    def refuse_unsound(self, guard: Guard) -> None:
        """Raise if this guard can't defend the strategy, or would do harm."""
        for layer in self.layers:
            name = type(layer).__name__
            if "fedsafe_guard" in vars(layer):
                raise ConfigError(f"{name} is already defended. List every defense in one config.")
            if is_a(layer, *RAW_BYTES):
                raise ConfigError(
                    f"{name} exchanges trees or raw bytes, and only numeric arrays can be judged. "
                    "Use a strategy over NumPy or torch arrays, or run this one undefended."
                )
        hooks = ("score_clients", "pre_aggregate", "aggregate")
        judges = [name for hook in hooks for name in guard.having(hook)]
        if self.private and guard.enforcing and judges:
            raise ConfigError(
                f"{judges[0]} would weaken differential privacy: the noise is calibrated to a "
                "fixed number of equally weighted clients. Use 'defenses: []' or 'mode: monitor'."
            )


def _owners(strategy: object, method: str) -> set[str]:
    """Who has a hand in a method: Flower's classes by name, and "user" for anybody else."""
    kinds = [kind for kind in type(strategy).__mro__ if method in vars(kind)]
    names = {kind.__name__ if kind.__module__.startswith("flwr.") else "user" for kind in kinds}
    return (names | {"user"} if method in vars(strategy) else names) - {"Strategy"}
