"""The examples as users start them: separate processes, FedML's YAML and `fedsafe run`."""

import re
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from fedml_runs import MPIEXEC, TIMEOUT

EXAMPLES = Path(__file__).parents[2] / "examples"
FEDSAFE = Path(sys.executable).with_name("fedsafe")
TRAIN = ["train.py", "--cf", "fedml_config.yaml"]


@pytest.fixture
def example(tmp_path, monkeypatch):
    """Copy an example and go there. Keywords replace settings in its YAML."""

    def example(name, **settings):
        shutil.copytree(EXAMPLES / name, tmp_path, dirs_exist_ok=True)
        monkeypatch.chdir(tmp_path)
        sections = yaml.safe_load(Path("fedml_config.yaml").read_text())
        for section in sections.values():
            section.update({key: settings[key] for key in section.keys() & settings.keys()})
        Path("fedml_config.yaml").write_text(yaml.safe_dump(sections))

    return example


def start(*command, code=0):
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


def accuracy(output):
    return float(re.search(r"accuracy: (\S+)", output)[1])


def test_the_yaml_key_defends_an_unchanged_script(example):
    example("fedml-simulation")
    plain, defended = start(sys.executable, *TRAIN), start(FEDSAFE, "run", *TRAIN)
    assert re.search(r"round 10: 5 of 7 replies used; 2 flagged \| 2: .* \| 6: ", defended)
    assert accuracy(defended) > max(0.9, accuracy(plain))


def test_the_launcher_follows_mpi_ranks(example):
    example("fedml-simulation", backend="MPI", client_num_per_round=3, fedsafe="median")
    output = start(FEDSAFE, "run", MPIEXEC, "-n", "4", sys.executable, *TRAIN)
    assert "round 10: 3 of 3 replies used" in output


def test_a_refusal_on_the_server_ends_every_mpi_rank(example):
    example("fedml-simulation", backend="MPI", client_num_per_round=1, fedsafe="median")
    output = start(MPIEXEC, "-n", "2", FEDSAFE, "run", *TRAIN, code=1)
    assert "median needs 3 replies a round" in output


def test_cross_silo_over_grpc(example):
    example("fedml-cross-silo")
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(5)]
        ports = iter([str(bound.getsockname()[1]) for bound in sockets])
    addresses = Path("addresses.csv")
    addresses.write_text(re.sub(r"889\d", lambda _: next(ports), addresses.read_text()))
    output = start(sys.executable, "run.py")
    assert set(re.findall(r"of 4 replies used; [^0] flagged \| (\d): fedrace", output)) == {"4"}
    assert accuracy(output) > 0.85
