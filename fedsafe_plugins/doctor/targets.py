"""Telling what the doctor was given, and running the checks that apply to it."""

from dataclasses import replace
from importlib.metadata import entry_points
from pathlib import Path

from fedsafe_plugins.doctor.findings import Findings
from fedsafe_plugins.doctor.guard_checks import ANY_HOST, Setup, build_guard, check_run
from fedsafe_plugins.doctor.model_checks import check_model, read_state
from fedsafe_plugins.loading.entry_points import installed_names


def check_target(
    findings: Findings, target: str | None, clients: int | None, model: Path | None
) -> None:
    """Run every check that applies. A failed one stops only those that depend on it."""
    state = None
    if model:
        with findings.collecting():
            state = read_state(model)
    with findings.collecting():
        for run in _runs(findings, target):
            host = replace(run.host, clients_per_round=clients or run.host.clients_per_round)
            start, start_from = state, run.guard.config.start_from
            if start_from and not model:
                with findings.collecting():
                    start = read_state(start_from)
            check_run(findings, Setup(run.guard, host), start)
            if start is not None:
                check_model(findings, run.guard, start)


def _runs(findings: Findings, target: str | None) -> list[Setup]:
    path = Path(target or "").expanduser()
    # A folder that is named after a defense, such as an output_dir, is no app.
    is_name = target in installed_names() and not (path / "pyproject.toml").exists()
    checks = [entry.load() for entry in entry_points(group="fedsafe.doctors")]
    for check in checks if target and not is_name else ():
        if (setups := check(findings, path)) is not None:
            return setups
    for check in checks:
        check(findings, None)
    guard = build_guard(findings, target, Path.cwd())
    return [Setup(guard, ANY_HOST)] if guard else []
