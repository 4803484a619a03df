"""These tests need FedML's own environment: `nox -s fedml` builds it and runs them."""

import json
import os
import runpy
import tempfile
from pathlib import Path

import pytest

STARTUP = Path(__file__).with_name("startup")

# FedML writes to its home folder, on import too, and reads settings from there.
HOME = tempfile.TemporaryDirectory(prefix="fedsafe-")
os.environ.update(
    HOME=HOME.name,
    PYTHONPATH=str(STARTUP),
    WANDB_ERROR_REPORTING="false",
    OMP_NUM_THREADS="1",
    # mpiexec.gforker ends the run when a rank prints a progress bar's block characters, or the
    # curly quotes of a shell's message.
    LC_ALL="C",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    TQDM_DISABLE="1",
    # MPICH's ranks talk through shared memory alone.
    MPIR_CVAR_CH4_NETMOD="ucx",
    UCX_TLS="self,sm",
)
STARTED = runpy.run_path(str(STARTUP / "sitecustomize.py"), run_name="startup")


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    from fedml_runs import Ranks

    ranks = Ranks(lambda: tmp_path_factory.mktemp("ranks"))
    yield ranks
    ranks.stop()


@pytest.fixture
def run(ranks):
    """Run a `Job` of any kind, and return the server's final state."""
    from fedml_runs import Job

    def run(*fields, **more):
        job = Job(*fields, **more)
        return ranks.run(job) if job.kind in ("mpi", "silo") else job.run()

    return run


@pytest.fixture
def logged(tmp_path):
    """Read the rounds that a run with `output_dir=tmp_path` logged."""
    return lambda: list(map(json.loads, (tmp_path / "rounds.jsonl").read_text().splitlines()))
