"""Installed packages, against what this one declares and what its adapters were tested with."""

import platform
from importlib.metadata import PackageNotFoundError, requires, version
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement

from fedsafe_plugins.doctor.findings import Findings

PACKAGE = "fedsafe-plugins"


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


def check_toolkits(findings: Findings, only: str | None) -> None:
    """Check the toolkit that is known to be used, or else every installed one."""
    from fedsafe_plugins.hosting.versions import TESTED, check_version

    # OpenFedLLM is a checkout and not a package. Without it, trl is some other program's.
    in_checkout = Path("federated_learning").is_dir() or find_spec("federated_learning")
    for package in [only] if only else TESTED:
        if (found := installed(package)) and (package != "trl" or in_checkout):
            findings.facts.append(f"{package} {found}")
            with findings.collecting():
                check_version(package, *TESTED[package], refuse=True)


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
