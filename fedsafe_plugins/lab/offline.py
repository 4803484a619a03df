"""Running Flower and Ray on this machine alone: both call out by default."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

SWITCHES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this keeps Ray on loopback on every system.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


@contextmanager
def flower_offline() -> Iterator[Path]:
    """Switch off telemetry, update checks and cloud discovery. Yields the scratch home folder.

    Enter it before importing `flwr` or `ray`, which read some of these on import. Child
    processes inherit it.
    """
    with tempfile.TemporaryDirectory(prefix="fedsafe-", ignore_cleanup_errors=True) as scratch:
        home = Path(scratch)
        # With this file in its home, Ray doesn't probe for a cloud provider.
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        homes = {"HOME": scratch, "USERPROFILE": scratch, "FLWR_HOME": str(home / ".flwr")}
        with patch.dict(os.environ, SWITCHES | homes):
            yield home
