"""What `fedsafe doctor` checks for OpenFedLLM."""

from importlib.util import find_spec
from pathlib import Path

from fedsafe_openfedllm.seams import TESTED
from fedsafe_plugins.doctor.findings import Findings
from fedsafe_plugins.doctor.packages import check_toolkit


def check(findings: Findings, target: Path | None) -> None:
    """Check the installed version. Outside OpenFedLLM's checkout, trl is some other program's."""
    if not target and (Path("federated_learning").is_dir() or find_spec("federated_learning")):
        check_toolkit(findings, *TESTED)
