"""Tests against toolkits that can't share the main environment. `make test` runs them all."""

import os
import re

import nox

nox.options.default_venv_backend = "uv"
nox.options.reuse_existing_virtualenvs = True
nox.options.download_python = "never"
nox.options.error_on_missing_interpreters = True

# FedML installs on no later Python, and the other toolkits' pins have no builds for Python 3.14.
OLDER_PYTHON = "3.11"


def install(session: nox.Session, *requirements: str) -> None:
    # uv doesn't read pip's settings, and this one may point to a CPU build of torch.
    links = [f"--find-links={link}" for link in os.environ.get("PIP_FIND_LINKS", "").split()]
    # Some tests install a package with pip.
    session.install(*links, "-c", "constraints.txt", "hatchling", "pip", "pytest", *requirements)


def require_checkout(session: nox.Session, variable: str, project: str) -> None:
    if variable not in os.environ:
        session.error(f"Set {variable} to a checkout of {project}.")


@nox.session(python=OLDER_PYTHON)
def fedml(session: nox.Session) -> None:
    """FedML in one process, over MPI and over gRPC. MPI comes as the MPICH team's wheel."""
    install(session, "-e", ".[fedml,llm]", "fedml[grpc]", "mpi4py", "mpich>=5,<6")
    session.run("pytest", *(session.posargs or ["integration_tests/fedml"]))


@nox.session(python=OLDER_PYTHON, name="flower-oldest")
def flower_oldest(session: nox.Session) -> None:
    """The oldest Flower that the `flower` extra allows. The main environment has the newest."""
    install(session, "-e", ".[flower,llm]", "flwr==1.21.0", "hypothesis")
    tests = ["integration_tests/flower", "-m", "not any_flower"]
    session.run("pytest", *(session.posargs or tests))


# conda-forge has Python 3.10, and a CPU build of this old torch.
@nox.session(python="3.10", venv_backend="micromamba", default=False)
def oldest(session: nox.Session) -> None:
    """The oldest Python, with the oldest release series of each core dependency."""
    session.conda_install("pytorch-cpu=2.1", "numpy=1.23", channel="conda-forge")
    declared = nox.project.load_toml("pyproject.toml")["project"]["dependencies"]
    run_core_tests(session, *(re.sub(r">=([\d.]+)", r"==\1.*", line) for line in declared))


@nox.session(python="3.15", default=False)
def newest(session: nox.Session) -> None:
    """The core on the newest Python, where Ray's lack of a build doesn't matter."""
    run_core_tests(session)


def run_core_tests(session: nox.Session, *pins: str) -> None:
    session.install("-e", ".", "pytest", "hypothesis", *pins)
    parts = ("engine", "defenses", "fedrace", "launcher", "test_conformance.py")
    session.run("pytest", *(session.posargs or [f"tests/{part}" for part in parts]))


@nox.session(python=OLDER_PYTHON, default="OPENFEDLLM_DIR" in os.environ)
def openfedllm(session: nox.Session) -> None:
    """OpenFedLLM's own scripts, from the checkout that OPENFEDLLM_DIR names."""
    require_checkout(session, "OPENFEDLLM_DIR", "OpenFedLLM")
    install(session, "-e", ".[openfedllm]", "-r", "integration_tests/openfedllm/requirements.txt")
    session.run("pytest", *(session.posargs or ["integration_tests/openfedllm"]))


@nox.session(python=OLDER_PYTHON, name="flower-apps", default="FLOWER_DIR" in os.environ)
def flower_apps(session: nox.Session) -> None:
    """Flower's own example apps, from the checkout that FLOWER_DIR names."""
    require_checkout(session, "FLOWER_DIR", "Flower")
    tests = "integration_tests/real_apps/flower"
    install(session, "-e", ".", "-r", f"{tests}/requirements.txt")
    session.run("pytest", *(session.posargs or [tests]))


@nox.session(python=OLDER_PYTHON, default="FEDML_DIR" in os.environ)
def fedllm(session: nox.Session) -> None:
    """FedML's FedLLM, from the checkout that FEDML_DIR names."""
    require_checkout(session, "FEDML_DIR", "FedML")
    tests = "integration_tests/real_apps/fedllm"
    install(session, "-e", ".[fedml]", "fedml[grpc]", "-r", f"{tests}/requirements.txt")
    session.run("pytest", *(session.posargs or [tests]))
