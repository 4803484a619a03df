"""FedML's YAML, checked by the adapter's own rules and without FedML."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from fedsafe_fedml.setups import build_guard, check_setup, sends_evidence
from fedsafe_plugins import ConfigError
from fedsafe_plugins.config.files import parse_file
from fedsafe_plugins.doctor.findings import Findings
from fedsafe_plugins.doctor.guard_checks import ANY_HOST, Run
from fedsafe_plugins.doctor.stand_ins import stand_ins

SECTIONS = {"common_args", "train_args", "fedsafe_args"}


def read_sections(path: Path) -> Mapping[str, Any] | None:
    """The file's sections, if it is FedML's YAML."""
    with suppress(ConfigError):  # It is then taken for a guard's config, and refused as one.
        content = parse_file(path)
        if isinstance(content, Mapping) and SECTIONS & content.keys():
            return content
    return None


def check_yaml(findings: Findings, path: Path, content: Mapping[str, Any]) -> list[Run]:
    """Check FedML's settings, and return the guard that they ask for."""
    args = SimpleNamespace(training_type="simulation", backend="sp", dp_solution_type=None)
    args.yaml_config_file = path
    # Like FedML, this drops the sections' names.
    for name, section in content.items():
        if isinstance(section, Mapping):
            vars(args).update({str(key): value for key, value in section.items()})
        else:
            findings.problems.append(
                f"FedML reads {name} as a section, and it holds no keys. "
                "Write the config as fedsafe_args: {fedsafe: CONFIG}."
            )
    findings.warnings.append(
        "FedML itself ignores fedsafe_args. The run is defended only if it is started with "
        "`fedsafe run SCRIPT --cf FILE`, or if the script calls fedsafe_fedml.install()."
    )
    clients = getattr(args, "client_num_per_round", None)
    if not (isinstance(clients, int) and clients > 0):
        findings.problems.append("Set client_num_per_round, under train_args, to a whole number.")
        clients = None
    with findings.collecting():
        check_setup(args)
    evidence = sends_evidence(args)
    host = replace(
        ANY_HOST,
        name=f"FedML's {args.training_type} run{'' if evidence else ' under local DP'}",
        carries_evidence=evidence,
        ask_clients=ANY_HOST.ask_clients if evidence and args.backend == "sp" else None,
        clients_per_round=clients,
        deployed=args.training_type != "simulation",
    )
    with findings.collecting(), stand_ins(getattr(args, "fedsafe", None), path.absolute().parent):
        return [Run(build_guard(args, None), host)]
    return []
