"""The one call that defends a Flower strategy."""

from typing import TypeVar

from fedsafe_flower._message_api import MessageAdapter
from fedsafe_plugins import ConfigSource, Guard

StrategyT = TypeVar("StrategyT")


def defend(strategy: StrategyT, config: ConfigSource | Guard = None) -> StrategyT:
    """Put a guard into a strategy, and return that same strategy."""
    MessageAdapter(strategy, Guard.from_config(config))
    return strategy
