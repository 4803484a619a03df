"""Defends FedML's simulations and cross-silo runs, with no change to FedML."""

import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from typing import Any

from fedsafe_fedml.client import build_client, build_helper
from fedsafe_fedml.server import build_server
from fedsafe_fedml.setups import build_guard, setup_problems
from fedsafe_fedml.single_process import build_simulator
from fedsafe_plugins import (
    ConfigSource,
    FedSafeError,
    Guard,
    Host,
    Installation,
    Session,
    check_version,
)

__all__ = ["install", "launch"]

TESTED = ("fedml", "0.9.6", "0.9.6")
_SIMULATOR = "fedml.simulation.simulator:SimulatorSingleProcess"
_SERVERS = (
    "fedml.cross_silo.server.fedml_server_manager:FedMLServerManager",
    "fedml.simulation.mpi.fedavg.FedAvgServerManager:FedAVGServerManager",
    "fedml.simulation.mpi.fedopt.FedOptServerManager:FedOptServerManager",
    "fedml.simulation.mpi.fedprox.FedProxServerManager:FedProxServerManager",
)
_CLIENTS = (
    "fedml.cross_silo.client.fedml_client_master_manager:ClientMasterManager",
    "fedml.simulation.mpi.fedavg.FedAvgClientManager:FedAVGClientManager",
    "fedml.simulation.mpi.fedopt.FedOptClientManager:FedOptClientManager",
    "fedml.simulation.mpi.fedprox.FedProxClientManager:FedProxClientManager",
)
_HELPER = "fedml.cross_silo.client.fedml_client_slave_manager:ClientSlaveManager"


def install(config: ConfigSource | Guard = None) -> Installation:
    """Guard every FedML runner that this process builds from now on.

    Without `config`, the `fedsafe` key of FedML's YAML is used. Only a server reads either, so
    one script serves the clients too. The result is a context manager, and has `uninstall()`.
    """
    check_version(*TESTED, refuse=True)
    runner = resolve_name("fedml:FedMLRunner")
    installation = Installation("FedML")
    builders = {
        _SIMULATOR: partial(build_simulator, installation, config),
        **dict.fromkeys(_SERVERS, partial(build_server, installation, config)),
        **dict.fromkeys(_CLIENTS, partial(build_client, installation)),
        _HELPER: partial(build_helper, installation),
    }
    installation.wrap(runner, "__init__", partial(_build_runner, installation, config))
    for name, build in builders.items():
        installation.wrap(resolve_name(name), "__init__", partial(_if_supported, build))
    return installation


launch = install


def _if_supported(
    build: Any, stock: Callable[..., None], owner: Any, args: Any, *rest: Any, **named: Any
) -> None:
    # The helper of a silo is built from few arguments, and guards nothing itself.
    unsupported = hasattr(args, "backend") and setup_problems(args)
    (stock if unsupported else partial(build, stock))(owner, args, *rest, **named)


def _build_runner(
    installation: Installation,
    config: ConfigSource | Guard,
    stock: Callable[..., None],
    runner: Any,
    args: Any,
    device: Any,
    dataset: Any,
    model: Any,
    client_trainer: Any = None,
    server_aggregator: Any = None,
    algorithm_flow: Any = None,
) -> None:
    if problems := setup_problems(args, algorithm_flow):
        # This refuses them, unless the run is only monitored.
        Session(build_guard(args, config), Host("FedML", problems=problems))
        installation.act_as_client()
    try:
        # Everywhere but in a single process, this constructor runs the whole training.
        stock(
            runner, args, device, dataset, model, client_trainer, server_aggregator, algorithm_flow
        )
    except FedSafeError:
        if args.backend == "MPI" and not resolve_name("mpi4py.MPI").Is_finalized():
            # The other ranks would wait for ever. An abort drops what mpiexec hasn't yet relayed.
            print(traceback.format_exc(), file=sys.stderr, flush=True)
            time.sleep(1)
            args.comm.Abort(1)
        raise
