"""Telling what the doctor was given, and running the checks that apply to it."""

from dataclasses import replace
from pathlib import Path

from fedsafe_plugins.doctor.fedml_checks import check_yaml, read_sections
from fedsafe_plugins.doctor.findings import Findings
from fedsafe_plugins.doctor.guard_checks import ANY_HOST, Run, build_guard, check_run
from fedsafe_plugins.doctor.model_checks import check_model, read_state
from fedsafe_plugins.doctor.packages import check_extra, check_toolkits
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
            check_run(findings, Run(run.guard, host), start)
            if start is not None:
                check_model(findings, run.guard, start)


def _runs(findings: Findings, target: str | None) -> list[Run]:
    path = Path(target or "").expanduser()
    # A folder that is named after a defense, such as an output_dir, is no app.
    is_name = target in installed_names() and not (path / "pyproject.toml").exists()
    if target and path.is_dir() and not is_name:
        check_toolkits(findings, "flwr")
        if not check_extra(findings, "A Flower app", "flower", "flwr"):
            return []
        from fedsafe_plugins.doctor.flower_checks import check_app

        return check_app(findings, path)
    if content := read_sections(path):
        check_toolkits(findings, "fedml")
        check_extra(findings, "FedML's YAML", "fedml", "fedml")
        return check_yaml(findings, path, content)
    check_toolkits(findings, None)
    guard = build_guard(findings, target, Path.cwd())
    return [Run(guard, ANY_HOST)] if guard else []
