"""Tests against toolkits that can't share the main environment. `make test` runs them all."""

import os

import nox

nox.options.default_venv_backend = "venv"
nox.options.reuse_existing_virtualenvs = True


def install(session: nox.Session, *requirements: str) -> None:
    # torch comes first and alone: beside other requirements, pip may pick a CUDA build of it.
    session.install("-c", "constraints.txt", "torch")
    session.install("-c", "constraints.txt", "hatchling", "pytest", *requirements)


@nox.session
def fedml(session: nox.Session) -> None:
    """FedML in one process, over MPI and over gRPC. MPI comes as the MPICH team's wheel."""
    install(session, "-e", ".[fedml,llm]", "fedml[grpc]", "mpi4py", "mpich>=5,<6")
    session.run("pytest", *(session.posargs or ["integration_tests/fedml"]))


@nox.session(name="flower-oldest")
def flower_oldest(session: nox.Session) -> None:
    """The oldest Flower that the `flower` extra allows. The main environment has the newest."""
    install(session, "-e", ".[flower,llm]", "flwr==1.21.0", "hypothesis")
    session.run("pytest", *(session.posargs or ["integration_tests/flower"]))


@nox.session(default="OPENFEDLLM_DIR" in os.environ)
def openfedllm(session: nox.Session) -> None:
    """OpenFedLLM's own scripts, from the checkout that OPENFEDLLM_DIR names."""
    if "OPENFEDLLM_DIR" not in os.environ:
        session.error("Set OPENFEDLLM_DIR to a checkout of OpenFedLLM.")
    install(session, "-e", ".[openfedllm]", "-r", "integration_tests/openfedllm/requirements.txt")
    session.run("pytest", *(session.posargs or ["integration_tests/openfedllm"]))
