"""Importing a researcher's own code, which needn't be installed."""

import pkgutil
from typing import TypeVar

from fedsafe_hooks import ConfigError

BaseT = TypeVar("BaseT")


def import_class(path: str, base: type[BaseT]) -> type[BaseT]:
    """The subclass of `base` at a path such as `my.module:MyClass`."""
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"Can't import {path}: {error}. Put its file in the current folder, or install it."
        ) from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ConfigError(f"{path} must be a subclass of {base.__name__}.")
    return found
