"""Telling the operator that a toolkit's version is not one that its adapter was tested with."""

from importlib.metadata import PackageNotFoundError, version

from packaging.specifiers import SpecifierSet

from fedsafe_hooks import ConfigError
from fedsafe_plugins.audit.log import logger


def check_version(package: str, oldest: str, newest: str, *, refuse: bool = False) -> None:
    """Warn, or refuse, if the installed `package` is outside the tested range.

    A `newest` of "1.42" takes in 1.42.3. A package that pip doesn't know of is let through.
    """
    try:
        found = version(package)
    except PackageNotFoundError:
        return
    ranges = (f">={oldest},<={newest}", f"=={newest}.*")
    if any(SpecifierSet(each).contains(found, prereleases=True) for each in ranges):
        return
    tested = oldest if oldest == newest else f"{oldest} to {newest}"
    message = f"fedsafe-plugins is tested with {package} {tested}, and this is {found}."
    if refuse:
        raise ConfigError(f"{message} Install {package}=={newest}.")
    logger.warning("%s If the run fails, install a tested one.", message)
