"""Other people's apps, run from their checkouts. `nox -s flower-apps fedllm` runs these tests."""

import os
import runpy
import sys
from functools import cache
from pathlib import Path

import pytest

HERE = Path(__file__).parent
# It keeps each process on loopback, and lets torchvision import beside a CPU-only torch.
STARTUP = HERE.parent / "fedml" / "startup"

sys.path += [str(HERE), str(HERE / "flower")]
os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", OMP_NUM_THREADS="1")


@cache
def _start_up():
    os.environ["PYTHONPATH"] = str(STARTUP)
    return runpy.run_path(str(STARTUP / "sitecustomize.py"), run_name="startup")


@pytest.fixture(scope="session")
def checkout():
    def checkout(variable):
        if variable not in os.environ:
            pytest.skip(f"{variable} names no checkout")
        _start_up()
        return Path(os.environ[variable]).resolve()

    return checkout


@pytest.fixture(scope="session")
def language_model(tmp_path_factory):
    from tiny_llm import build_tiny_model

    return build_tiny_model(tmp_path_factory.mktemp("language-model"), "alpaca")
