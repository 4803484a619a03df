"""Installed packages, against what this one declares and what its adapters were tested with."""

import platform
import sys
from importlib.metadata import PackageNotFoundError, requires, version

from packaging.requirements import Requirement

from fedsafe_plugins.doctor.findings import Findings

PACKAGE = "fedsafe-plugins"
NEWEST_PYTHON_WITH_RAY = (3, 14)


def check_core(findings: Findings) -> bool:
    """Check the core's requirements. False if one is missing, so that nothing else can run."""
    core = _requirements("")
    shown = [f"{name} {installed(name)}" for name in (PACKAGE, "torch") if installed(name)]
    findings.facts.append(", ".join([f"Python {platform.python_version()}", *shown]))
    for requirement in core:
        _check(findings, requirement, PACKAGE, f"pip install '{requirement.name}'")
    return all(installed(requirement.name) for requirement in core)


def check_extra(findings: Findings, user: str, extra: str, package: str) -> bool:
    """Check one package of an extra. False if it is missing."""
    declared = [each for each in _requirements(extra) if each.name == package]
    requirement = declared[0] if declared else Requirement(package)
    _check(findings, requirement, user, f"pip install '{PACKAGE}[{extra}]'")
    return installed(package) is not None


def check_toolkit(findings: Findings, package: str, oldest: str, newest: str) -> None:
    """Check a toolkit's version, if it is installed."""
    from fedsafe_plugins.hosting.versions import check_version  # It needs torch.

    if found := installed(package):
        findings.facts.append(f"{package} {found}")
        with findings.collecting():
            check_version(package, oldest, newest, refuse=True)


def why_no_ray() -> str | None:
    """Why Ray is missing, if this Python is the cause. Flower's extra then leaves it out."""
    if sys.version_info[:2] <= NEWEST_PYTHON_WITH_RAY or installed("ray"):
        return None
    this, newest = (".".join(map(str, x[:2])) for x in (sys.version_info, NEWEST_PYTHON_WITH_RAY))
    return f"Ray has no build for Python {this} yet. Use an environment with Python {newest}."


def installed(package: str) -> str | None:
    """The installed version, found without importing the package."""
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _requirements(extra: str) -> list[Requirement]:
    declared = map(Requirement, requires(PACKAGE) or ())
    return [r for r in declared if not r.marker or r.marker.evaluate({"extra": extra})]


def _check(findings: Findings, requirement: Requirement, user: str, command: str) -> None:
    name, wanted = requirement.name, requirement.specifier
    if not (found := installed(name)):
        findings.problems.append(f"{user} needs {name}, which is not installed. Run: {command}")
    elif not wanted.contains(found, prereleases=True):
        findings.problems.append(
            f"{user} needs {name}{wanted}, and this is {found}. Run: pip install '{name}{wanted}'"
        )
