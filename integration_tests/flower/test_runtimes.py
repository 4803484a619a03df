"""Flower's real runtimes, on loopback. Each run is slow, so each test checks much."""

import json
import os
import re
import shutil
import socket
import sys
import time
from collections import Counter
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import numpy as np
import psutil
import pytest

from flower_folders import plain_client

HERE = Path(__file__).parent
EXAMPLE = HERE.parents[1] / "examples/flower-digits"
# The oldest release has three gRPC ports where the newest has one for HTTP.
OLDEST = version("flwr").startswith("1.21.")
PATIENCE = 400


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def kill(process):
    """End a process and all that it started."""
    with suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


class Machine:
    """Starts Flower's programs, each with a home and a log of its own."""

    def __init__(self, folder):
        self.folder, self.processes = folder, {}
        self.control_port = free_port()
        self.fleet_port = free_port() if OLDEST else self.control_port

    def start(self, name, *command, **variables):
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        env = os.environ | {"PATH": path, "FLWR_HOME": str(self.folder / name), **variables}
        with open(self.folder / f"{name}.log", "w") as log:
            process = psutil.Popen(list(map(str, command)), env=env, stdout=log, stderr=log)
        self.processes[name] = process
        return process

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def wait_for(self, condition, name):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            ended = self.processes[name].poll() is not None
            assert condition() or not (ended or time.monotonic() > deadline), self.log(name)
            time.sleep(0.1)

    def superlink(self, *options):
        addresses = ["--host", "127.0.0.1", "--port", self.control_port]
        if OLDEST:
            ports = {"control": self.control_port, "fleet": self.fleet_port}
            ports |= {"serverappio": free_port(), "simulationio": free_port()}
            addresses = [f"--{api}-api-address=127.0.0.1:{port}" for api, port in ports.items()]
        self.start("link", "flower-superlink", "--insecure", *addresses, *options)
        self.wait_for(lambda: is_listening(self.control_port), "link")

    def supernode(self, index):
        own = "--clientappio-api-address=127.0.0.1:" if OLDEST else "--port="
        return self.start(
            f"supernode{index}",
            *("flower-supernode", "--insecure", f"--superlink=127.0.0.1:{self.fleet_port}"),
            *(f"{own}{free_port()}", f"--node-config=partition-id={index}"),
            **plain_client(self.folder),
        )

    def flwr_run(self, app, run_config, simulated_nodes=None):
        app = shutil.copytree(app, self.folder / "app")
        connection = f'address = "127.0.0.1:{self.control_port}"\ninsecure = true\n'
        options = []
        if OLDEST:
            if simulated_nodes:
                connection += f"options.num-supernodes = {simulated_nodes}\n"
            with open(app / "pyproject.toml", "a") as file:
                file.write('[tool.flwr.federations]\ndefault = "test"\n')
                file.write(f"[tool.flwr.federations.test]\n{connection}")
        else:
            (self.folder / "run").mkdir()
            (self.folder / "run/config.toml").write_text(f"[superlink.test]\n{connection}")
            if simulated_nodes:
                options = [f"--federation-config=num-supernodes={simulated_nodes}"]
        command = ["flwr", "run", app, "test", "--stream", "--run-config", run_config, *options]
        return self.start("run", *command)


@pytest.fixture
def machine(tmp_path):
    machine = Machine(tmp_path)
    yield machine
    for process in machine.processes.values():
        kill(process)


def read_rounds(folder):
    return [json.loads(line) for line in (folder / "rounds.jsonl").read_text().splitlines()]


def test_the_example_survives_its_attackers_under_flwr_run(machine):
    machine.superlink("--simulation")
    machine.flwr_run(EXAMPLE, "rounds=3", simulated_nodes=8)
    machine.wait_for(lambda: "Final accuracy" in machine.log("run"), "run")
    log = machine.log("run")
    lines = re.findall(r"fedsafe round (\d): .*; (\d) flagged", log)
    assert [number for number, _ in lines] == ["1", "2", "3"]
    assert all(int(flagged) >= 2 for _, flagged in lines)
    assert "'fedsafe-flagged'" in log
    assert float(re.search(r"Final accuracy: (\S+)", log)[1]) > 0.8


def test_both_apis_carry_evidence_and_questions_in_a_simulation(machine, tmp_path):
    script = machine.start("script", sys.executable, HERE / "simulated.py", tmp_path)
    assert script.wait(PATIENCE) == 0, machine.log("script")
    for api, defense in (("message", "flshield"), ("older", "fedrace")):
        (round,) = read_rounds(tmp_path / api)
        verdicts = round["verdicts"].values()
        statuses = Counter(v["status"].replace("watched", "judged") for v in verdicts)
        assert statuses == {"judged": 5, "rejected": 1, "lost": 1}
        assert all(defense in v["scores"] for v in verdicts if v["status"] in ("judged", "watched"))
        assert not round["skipped"]


def test_a_deployment_outlives_garbage_and_a_dying_node(machine, tmp_path):
    config = tmp_path / "guard.yaml"
    config.write_text("{defenses: [], output_dir: audit}")
    machine.superlink()
    supernodes = [machine.supernode(index) for index in range(4)]
    machine.flwr_run(HERE / "deployed", f"fedsafe='{config}' folder='{tmp_path}'")
    machine.wait_for((tmp_path / "hanging").exists, "run")
    kill(supernodes[3])
    machine.wait_for(lambda: machine.processes["run"].poll() is not None, "run")

    ids = [(tmp_path / f"node-{index}").read_text() for index in range(4)]
    first, second = ([r["verdicts"][id_] for id_ in ids] for r in read_rounds(tmp_path / "audit"))
    assert [v["status"] for v in first] == ["judged", "judged", "rejected", "judged"]
    assert [v["status"] for v in second] == ["judged", "judged", "rejected", "lost"]
    assert [v["flagged"] for v in second] == [False, False, True, False]
    np.testing.assert_allclose(np.load(tmp_path / "model.npy"), (1 + 3 + 5) / 3 + (1 + 3) / 2)
    assert machine.log("run").count("fedsafe round 2: 2 of 4 replies used") == 1
