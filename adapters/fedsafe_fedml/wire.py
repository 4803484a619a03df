"""Instructions and evidence as one more field of FedML's messages.

The user's code never sees that field, and a peer without this package ignores it.
"""

from base64 import b64decode, b64encode
from contextlib import suppress
from typing import Any

from fedsafe_plugins import MAX_EVIDENCE_BYTES, Values, pack

FIELD = "fedsafe"
FIRST_ROUND = "fedsafe_first_round"
MODEL = "model_params"


class _Unlogged(str):
    """FedML logs every field but the model. This shows only its size, and is sent as plain text."""

    def __repr__(self) -> str:
        return f"<{len(self):,} characters>"

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


def has_model(message: Any) -> bool:
    """Whether this is a global model on its way out, or an update on its way back."""
    return MODEL in message.get_params()


def encode(values: Values) -> str | None:
    """Text, since some of FedML's transports send the fields beside the model as JSON."""
    return _Unlogged(b64encode(pack(values)).decode()) if values else None


def decode(text: Any) -> object:
    """The packed bytes that `encode` wrote. Anything else comes back as it is, to be refused."""
    with suppress(TypeError, ValueError):
        return b64decode(text) if len(text) <= 2 * MAX_EVIDENCE_BYTES else text
    return text
