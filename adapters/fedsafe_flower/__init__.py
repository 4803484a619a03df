"""The Flower adapter: `defend` on the server, and evidence from clients."""

from fedsafe_plugins import TESTED, check_version

# First, so that an old Flower is named before an import from it fails.
check_version("flwr", *TESTED["flwr"])

from fedsafe_flower._client import (  # noqa: E402
    answer,
    attach_evidence,
    recording,
    reply_with_evidence,
)
from fedsafe_flower._defend import defend  # noqa: E402

__all__ = ["answer", "attach_evidence", "defend", "recording", "reply_with_evidence"]
