"""FedML's YAML, checked by the adapter's own rules and without FedML."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from fedsafe_fedml import TESTED
from fedsafe_fedml.setups import build_guard, describe_host
from fedsafe_plugins import ConfigError, parse_file
from fedsafe_plugins.doctor.findings import Findings
from fedsafe_plugins.doctor.guard_checks import ANY_HOST, Setup
from fedsafe_plugins.doctor.packages import check_extra, check_toolkit
from fedsafe_plugins.doctor.stub_imports import stubbed_imports

SECTIONS = {"common_args", "train_args", "fedsafe_args"}


def check(findings: Findings, path: Path | None) -> list[Setup] | None:
    """Check FedML's YAML, or with no path the installed version. None for another file."""
    content: Any = None
    with suppress(ConfigError):  # It is then taken for a guard's config, and refused as one.
        content = path and parse_file(path)
    if path and not (isinstance(content, Mapping) and SECTIONS & content.keys()):
        return None
    check_toolkit(findings, *TESTED)
    if not path:
        return []
    check_extra(findings, "FedML's YAML", "fedml", "fedml")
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
        args.client_num_per_round = None
    ask_clients = ANY_HOST.ask_clients if args.backend == "sp" else None
    host = describe_host(args, None, model=ANY_HOST.model, ask_clients=ask_clients)
    with (
        findings.collecting(),
        stubbed_imports(getattr(args, "fedsafe", None), path.absolute().parent),
    ):
        return [Setup(build_guard(args, None), host)]
    return []
