"""Poisoning defenses for federated learning, as plugins.

The public names are those of `fedsafe_plugins.api`. They load on first use, so that the command
line starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedsafe_plugins.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        # Tools probe modules for underscored names, which must not load torch.
        if name.startswith("_") and name != "__all__":
            raise AttributeError(name)
        return getattr(import_module("fedsafe_plugins.api"), name)
