"""Telling the operator that a toolkit's version is not one that its adapter was tested with."""

import logging
import re
from importlib.metadata import PackageNotFoundError, version

from fedsafe_hooks import ConfigError

TESTED = {"flwr": ("1.21", "1.42"), "fedml": ("0.9.6", "0.9.6"), "trl": ("0.8.6", "0.8.6")}
"""The oldest and newest tested release of each toolkit. OpenFedLLM has none, but depends on trl."""


def check_version(package: str, oldest: str, newest: str, *, refuse: bool = False) -> None:
    """Warn, or refuse, if the installed `package` is outside the tested range.

    A `newest` of "1.42" takes in 1.42.3. A package that pip doesn't know of is let through.
    """
    try:
        found = version(package)
    except PackageNotFoundError:
        return
    last = _numbers(newest)
    if _numbers(oldest) <= _numbers(found) and _numbers(found)[: len(last)] <= last:
        return
    tested = oldest if oldest == newest else f"{oldest} to {newest}"
    message = f"fedsafe-plugins is tested with {package} {tested}, and this is {found}."
    if refuse:
        raise ConfigError(f"{message} Install {package}=={newest}.")
    logging.getLogger("fedsafe").warning("%s If the run fails, install a tested one.", message)


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]
