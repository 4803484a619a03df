"""The `server` setting: building the model and the examples that are lent to defenses."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

import torch
from torch import nn

from fedsafe_hooks import ConfigError, Host, Server, State
from fedsafe_plugins.audit.log import logger
from fedsafe_plugins.config.model import Config
from fedsafe_plugins.models.batches import is_text
from fedsafe_plugins.models.borrowing import holding
from fedsafe_plugins.models.losses import batch_loss
from fedsafe_plugins.models.state import model_keys

MAX_BATCHES = 10_000


def lend(config: Config, host: Host, state: State) -> Server:
    """What defenses may borrow, checked against the state. The operator's model comes first."""
    if (setting := config.server) is None:
        return Server(host.model, (), host.device)
    if not any(x.needs.server_model or x.needs.server_data for x in config.defenses.values()):
        logger.warning("fedsafe: `server` is set, and none of the listed defenses needs it")
    # Seeded, so that a resumed run gets the same batches. The toolkit's randomness is left alone.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = host.model if setting.model is None else _build_model(setting.model)
        data = [] if setting.data is None else _read_batches(setting.data)
    if model is not None:
        try:
            model_keys(state, model.state_dict())
        except ConfigError as error:
            raise ConfigError(f"server: {error} Name the model that the clients train.") from None
    if model is not None and data and not is_text(data[0]):
        try:
            with holding(model, state), torch.no_grad():
                batch_loss(model, data[0])
        except Exception as error:
            raise ConfigError(
                f"server: the model fails on the first batch of data ({error}). Give batches of "
                "(inputs, labels), or dicts with a 'labels' entry, as a DataLoader makes them."
            ) from error
    return Server(model, data, host.device)


def _build_model(source: Any) -> nn.Module:
    model = source if isinstance(source, nn.Module) or not callable(source) else _call(source)
    if not isinstance(model, nn.Module):
        raise ConfigError(
            f"server: model gives a {type(model).__name__}. Name a torch module, or a class or "
            "function that builds one."
        )
    return model


def _read_batches(source: Any) -> list[Any]:
    data = _call(source) if callable(source) else source
    is_pair = isinstance(data, tuple | list) and all(hasattr(part, "shape") for part in data)
    if isinstance(data, Mapping) or (is_pair and data):
        return [data]
    batches = list(islice(data, MAX_BATCHES + 1)) if isinstance(data, Iterable) else []
    if not 0 < len(batches) <= MAX_BATCHES:
        raise ConfigError(
            f"server: data must give between 1 and {MAX_BATCHES:,} batches. Name a DataLoader or "
            "a list of batches, or a function that returns one."
        )
    return batches


def _call(factory: Any) -> Any:
    try:
        return factory()
    except Exception as error:
        raise ConfigError(
            f"server: {getattr(factory, '__name__', factory)}() raised {type(error).__name__}: "
            f"{error}. It is called with no arguments."
        ) from error
