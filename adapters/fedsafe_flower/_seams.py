"""The ways into Flower that it doesn't offer. Each is tried before use, and refused if it is gone.

`GuardedStrategy` needs none of them.
"""

import inspect
import time
from collections.abc import Iterator
from functools import cache
from types import SimpleNamespace
from typing import Any

import flwr.server.strategy
import flwr.server.workflow
import flwr.serverapp.strategy
from flwr.app import ArrayRecord, ConfigRecord
from flwr.client.mod import LocalDpMod
from flwr.clientapp import ClientApp
from flwr.common import Parameters
from flwr.server import Server

from fedsafe_flower._traits import CENTRAL_DP, is_a
from fedsafe_plugins import ConfigError

REGISTRATION_SECONDS = 30


def callers() -> Iterator[dict[str, Any]]:
    """The variables of each method that the present call runs inside, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_varnames[:1] == ("self",) and "self" in frame.f_locals:
            yield frame.f_locals


def called_by(*patterns: str) -> dict[str, Any]:
    """The variables of the innermost caller that is of such a Flower class. Empty if none is."""
    return next((each for each in callers() if is_a(each["self"], *patterns)), {})


def last_round() -> Any:
    """The length of a run in the older API, which never tells a strategy that its run ends."""
    for loop in callers():
        if is_a(loop["self"], "Server") and "num_rounds" in loop:
            return loop["num_rounds"]
    workflow = called_by("DefaultWorkflow")
    return workflow and workflow["context"].config.num_rounds


def is_simulation(link: object) -> bool:
    """Whether a grid or a client proxy leads to simulated clients. In doubt they are real."""
    return is_a(link, "InMemoryGrid", "Ray*ClientProxy")


def simulated_nodes(grid: Any, expected: int) -> list[str]:
    """A simulation's node ids by partition, which is the order in which they were registered."""
    if not is_a(grid, "InMemoryGrid"):
        return []
    state = getattr(grid, "state", None)
    nodes: Any = getattr(state, "nodes", getattr(state, "node_ids", None))
    _require(isinstance(nodes, dict), "the order of a simulation's nodes")
    deadline = time.monotonic() + REGISTRATION_SECONDS
    while len(nodes) < expected and time.monotonic() < deadline:
        time.sleep(0.05)
    return list(map(str, list(nodes)))


def under_local_dp() -> bool:
    """Whether this call is under `LocalDpMod`, or in a ClientApp that uses it anywhere."""
    _try_client_seams()
    return bool(called_by("LocalDpMod")) or _uses_local_dp(called_by("ClientApp").get("self"))


def _uses_local_dp(app: object) -> bool:
    for function in getattr(app, "_registered_funcs", {}).values():
        while inspect.isfunction(function):  # Flower chains mods through closures.
            chain = inspect.getclosurevars(function).nonlocals
            if is_a(chain.get("_mod"), "LocalDpMod"):
                return True
            function = chain.get("_ffn")
    return False


@cache
def _try_client_seams() -> None:
    app: Any = ClientApp()
    app.train(mods=[LocalDpMod(1, 1, 1, 0.1)])(lambda message, context: message)
    _require(_uses_local_dp(app), "a client's local differential privacy")


@cache
def try_server_seams() -> None:
    """Put a stand-in beneath each API's privacy wrapper, and see whether it notices."""
    noticed: list[object] = []

    def configure(*_: object) -> list[object]:
        noticed.append(called_by(*CENTRAL_DP))
        return []

    inner: Any = SimpleNamespace(configure_train=configure, configure_fit=configure)
    for api, method, arguments in (
        (flwr.serverapp.strategy, "configure_train", (ArrayRecord(), ConfigRecord(), None)),
        (flwr.server.strategy, "configure_fit", (Parameters([], "numpy.ndarray"), None)),
    ):
        wrapper = getattr(api, "DifferentialPrivacyServerSideFixedClipping", None)
        if wrapper:
            getattr(wrapper(inner, 1, 1, 1), method)(1, *arguments)
    _require(len(noticed) == 2 and all(noticed), "a differential-privacy wrapper")
    workflows = vars(flwr.server.workflow)
    _require("SecAggPlusWorkflow" in workflows, "secure aggregation")
    loops = {"num_rounds": Server.fit, "context": workflows["DefaultWorkflow"].__call__}
    _require(
        all(name in inspect.signature(x).parameters for name, x in loops.items()), "a run's end"
    )


def _require(found: bool, what: str) -> None:
    if not found:
        raise ConfigError(
            f"In this version of Flower the guard can't see {what}, so it would not be safe to go "
            "on. Install a tested version of Flower, or upgrade fedsafe-plugins."
        )
