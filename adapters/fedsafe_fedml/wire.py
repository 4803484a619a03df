"""Instructions and evidence as one more field of FedML's messages.

The user's code never sees that field, and a peer without this package ignores it.
"""

from base64 import b64decode, b64encode
from typing import Any

from fedsafe_plugins import FedSafeError, Values, pack, unpack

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


def decode(text: Any, max_bytes: float = float("inf")) -> dict[str, Any]:
    """Read what `encode` wrote. Anything else is a FedSafeError."""
    if text is None:
        return {}
    try:
        if len(text) * 3 // 4 > max_bytes:
            raise FedSafeError(f"the data is over the limit of {max_bytes:,} bytes")
        return unpack(b64decode(text))
    except (TypeError, ValueError) as error:
        raise FedSafeError("the data is not base64 text") from error
