"""Running real FedML: in this process, or on MPI ranks that stay up from one test to the next."""

import os
import pickle
import random
import subprocess
import sys
import time
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import fedml
import numpy as np
import torch
from fedml.core import FedMLAttacker, FedMLDefender, FedMLDifferentialPrivacy

import fedsafe_fedml
from fedml_tasks import Aggregator

# This launcher of MPICH's joins its ranks with pipes, where the default one listens on a port.
MPIEXEC = Path(sys.executable).with_name("mpiexec.gforker")
KINDS = {
    "sp": {"training_type": "simulation", "backend": "sp"},
    "mpi": {"training_type": "simulation", "backend": "MPI"},
    "silo": {"training_type": "cross_silo", "backend": "MPI", "scenario": "horizontal"},
    # Only for what a server refuses before it connects.
    "lone-server": {"training_type": "cross_silo", "backend": "GRPC", "scenario": "horizontal"},
}
UNGUARDED = "unguarded"
RANKS = 9
TIMEOUT = 300


class RanksFailed(Exception):
    """MPI ended early. The message is what the ranks printed."""


@dataclass
class Job:
    """One run. `settings` are FedML's own, and `patches` replace objects by dotted name."""

    kind: str
    task: object
    config: object = UNGUARDED
    settings: dict = field(default_factory=dict)
    aggregator: type = Aggregator
    patches: dict = field(default_factory=dict)
    client_settings: dict = field(default_factory=dict)

    @property
    def per_round(self):
        return self.settings.get("client_num_per_round", len(self.task.counts))

    def arguments(self, comm=None):
        rank = comm.rank if comm else 0
        defaults = {
            **KINDS[self.kind],
            "federated_optimizer": "FedAvg",
            "dataset": "test",
            "client_num_in_total": len(self.task.counts),
            "client_num_per_round": self.per_round,
            "client_id_list": str([rank] if rank else list(range(1, self.per_round + 1))),
            "worker_num": self.per_round + (self.kind == "mpi"),
            "comm_round": self.task.rounds,
            "frequency_of_the_test": 100,
            "epochs": 2,
            "client_optimizer": "sgd",
            "learning_rate": 0.2,
            "fedprox_mu": 0.1,
            "server_optimizer": "sgd",
            "server_lr": 0.7,
            "server_momentum": 0.9,
            "enable_wandb": False,
            "ci": 0,
            "using_gpu": False,
            "comm": comm,
            "rank": rank,
            "process_id": rank,
            "role": "client" if rank else "server",
        }
        return SimpleNamespace(**defaults | self.settings | (self.client_settings if rank else {}))

    def run(self, comm=None):
        """Play this process's part, and return the state that its model ends in."""
        args, task = self.arguments(comm), self.task
        fedml.core.mlops.pre_setup(args)
        for singleton in (FedMLAttacker, FedMLDefender, FedMLDifferentialPrivacy):
            singleton.get_instance().__init__()
        model, counts = task.model(), dict(enumerate(task.counts))
        batches = {slot: task.batches(slot) for slot in counts}
        dataset = [sum(task.counts), 1, None, batches[0], counts, batches, batches, 10]
        trainer = task.trainer and task.trainer(model, args, task, batches)
        patches = dict(self.patches)
        if self.kind == "sp" and trainer:
            # The single-process simulation takes no trainer but its own.
            patches.update(dict.fromkeys(_SP_TRAINERS, lambda *_, own=trainer: own))
            trainer = None
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        with ExitStack() as stack:
            for name, replacement in patches.items():
                stack.enter_context(mock.patch(name, replacement))
            with nullcontext() if self.config == UNGUARDED else fedsafe_fedml.install(self.config):
                aggregator = self.aggregator(model, args)
                fedml.FedMLRunner(args, "cpu", dataset, model, trainer, aggregator).run()
        return model.state_dict()


_SP_TRAINERS = (
    "fedml.simulation.sp.fedavg.fedavg_api.create_model_trainer",
    "fedml.simulation.sp.fedopt.fedopt_api.create_model_trainer",
    "fedml.simulation.sp.fedprox.fedprox_trainer.FedProxModelTrainer",
)


class Ranks:
    """Runs jobs under one `mpiexec`, since each rank takes seconds to import FedML."""

    def __init__(self, new_folder):
        self._new_folder = new_folder
        self._process = None

    def run(self, job):
        assert job.per_round < RANKS
        if not self._process:
            self._start()
        self._jobs += 1
        _publish(self._folder / f"job-{self._jobs}", job)
        result, deadline = self._folder / f"result-{self._jobs}", time.monotonic() + TIMEOUT
        while not result.exists():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RanksFailed((self._folder / "output").read_text(errors="replace")[-6000:])
            time.sleep(0.01)
        return pickle.loads(result.read_bytes())

    def stop(self):
        if self._process:
            self._process.terminate()
            self._process.wait()
            self._process = None

    def _start(self):
        self._jobs, self._folder = 0, self._new_folder()
        # mpi4py's runner ends all ranks when one of them raises.
        command = [MPIEXEC, "-n", str(RANKS), sys.executable, "-m", "mpi4py", __file__]
        with open(self._folder / "output", "w") as output:
            self._process = subprocess.Popen(
                command, cwd=self._folder, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )


def client_id(kind, slot):
    """Simulated clients count from 0, and silos from 1."""
    return str(slot + (kind == "silo"))


def flagged(round):
    return [id_ for id_, verdict in round["verdicts"].items() if verdict["flagged"]]


def _publish(path, value):
    path.with_suffix(".part").write_bytes(pickle.dumps(value))
    path.with_suffix(".part").rename(path)


def _serve():
    from fedml.cross_silo.server import fedml_server_manager
    from mpi4py import MPI

    # FedML would end MPI after the first job, and its cross-silo server would idle for 5 s.
    MPI.Finalize = lambda: None
    fedml_server_manager.time = SimpleNamespace(time=time.time, sleep=lambda seconds: None)
    world, launcher = MPI.COMM_WORLD, os.getppid()
    for number in range(1, sys.maxsize):
        while not (path := Path(f"job-{number}")).exists():
            if os.getppid() != launcher:
                os._exit(1)
            time.sleep(0.02)
        job = pickle.loads(path.read_bytes())
        if world.rank <= job.per_round:
            comm = world.Create_group(world.group.Incl(range(job.per_round + 1)))
            state = job.run(comm)
            if world.rank == 0:
                _publish(Path(f"result-{number}"), state)


if __name__ == "__main__":
    _serve()
