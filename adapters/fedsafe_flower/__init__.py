"""The Flower adapter: `defend` on the server, and evidence from clients.

The names load on first use, so that the doctor can speak of a Flower that is missing or too old.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from fedsafe_plugins import check_version

__all__ = [
    "GuardedStrategy",
    "answer",
    "attach_evidence",
    "defend",
    "recording",
    "reply_with_evidence",
]

TESTED = ("flwr", "1.21", "1.47")
check_version(*TESTED)

if TYPE_CHECKING:
    from fedsafe_flower._client import answer, attach_evidence, recording, reply_with_evidence
    from fedsafe_flower._defend import defend
    from fedsafe_flower.strategy import GuardedStrategy
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(name)
        module = {"GuardedStrategy": "strategy", "defend": "_defend"}.get(name, "_client")
        return getattr(import_module(f"{__name__}.{module}"), name)
