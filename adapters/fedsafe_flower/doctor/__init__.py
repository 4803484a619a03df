"""What `fedsafe doctor` checks in a Flower app, and what `fedsafe init` edits."""

from pathlib import Path

from fedsafe_flower import TESTED
from fedsafe_plugins.doctor.findings import Findings
from fedsafe_plugins.doctor.guard_checks import Setup
from fedsafe_plugins.doctor.packages import check_extra, check_toolkit, installed, why_no_ray


def check(findings: Findings, target: Path | None) -> list[Setup] | None:
    """Check an app's folder, or with no target the installed version. None for another target."""
    if target and not target.is_dir():
        return None
    check_toolkit(findings, *TESTED)
    if installed("flwr") and (reason := why_no_ray()):
        findings.warnings.append(f"Flower can run deployments here, but not simulations. {reason}")
    if not (target and check_extra(findings, "A Flower app", "flower", "flwr")):
        return []
    from fedsafe_flower.doctor.checks import check_app

    return check_app(findings, target)
