"""Showing text that a client or a file chose, so that it can't steer a terminal or fake a line."""

import re

# What could pass for an escape, spaces at either end, and all that isn't plain ASCII.
_SUSPECT = re.compile(r"\\(?=u\{)|\A | \Z|[^ -~]")


def visible(text: str) -> str:
    """Write whatever is invisible, or steers a display, as `\\u{hex}`. Unlike texts stay unlike."""
    return _SUSPECT.sub(_escape, text) or "\\u{}"


def shortened(text: str, limit: int = 160) -> str:
    """`visible`, with the middle left out beyond `limit` characters: ids often differ last."""
    text = visible(text)
    half = (limit - 3) // 2
    return text if len(text) <= limit else f"{text[:half]}...{text[-half:]}"


def _escape(match: re.Match[str]) -> str:
    char = match[0]
    return char if char.isprintable() and not char.isascii() else f"\\u{{{ord(char):x}}}"
