"""The one call that defends a Flower strategy."""

from collections.abc import Iterable
from typing import Any, TypeVar

from flwr.server import Server

from fedsafe_flower._in_place import InPlace
from fedsafe_flower._older_api import OlderApi
from fedsafe_plugins import ConfigError, ConfigSource, Guard

StrategyT = TypeVar("StrategyT")


def defend(
    strategy: StrategyT, config: ConfigSource | Guard = None, *, names: Iterable[str] | None = None
) -> StrategyT:
    """Put a guard into a strategy of either API, or into a `Server`'s, and return that object.

    `config` is whatever `Guard.from_config` takes; the guard is then `strategy.fedsafe_guard`.
    The older API's arrays have no names: for a defense that reads them, pass `model.state_dict()`
    or a list as `names`.
    """
    target: Any = strategy.strategy if isinstance(strategy, Server) else strategy
    if isinstance(target, type) or not any(
        hasattr(target, adapter.AGGREGATE) for adapter in (InPlace, OlderApi)
    ):
        raise ConfigError(f"defend() takes a Flower strategy such as FedAvg(), not {target!r}.")
    guard = Guard.from_config(config)
    if hasattr(target, OlderApi.AGGREGATE):
        OlderApi(target, guard, list(names or ()))
    elif names is None:
        InPlace(target, guard)
    else:
        raise ConfigError("The Message API's arrays have names already. Leave out 'names'.")
    return strategy
