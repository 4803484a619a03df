"""examples/flower-peft as its README runs it: a SuperLink, Ray, and real LoRA training."""

import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from fedsafe_plugins.cli import main
from fedsafe_plugins.models.llm.model import load_model
from tiny_llm import UNWANTED, WANTED, build_tiny_model, write_examples

peft = pytest.importorskip("peft")
pytest.importorskip("flwr", minversion="1.42", reason="the example uses today's command line")

EXAMPLE = Path(__file__).parents[2] / "examples" / "flower-peft"


@pytest.fixture
def flwr_run(tmp_path, monkeypatch):
    """Run the example on a SuperLink of the test's own, on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    home = tmp_path / "flwr"
    home.mkdir()
    (home / "config.toml").write_text(
        f'[superlink]\ndefault = "own"\n[superlink.own]\naddress = "127.0.0.1:{port}"\n'
        "insecure = true\n"
    )
    monkeypatch.setenv("FLWR_HOME", str(home))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)

    def run(settings):
        command = ["flwr", "run", EXAMPLE, "--stream", "--federation-config", "num-supernodes=4"]
        subprocess.run([*command, "--run-config", settings], check=True, timeout=900)

    command = ["flower-superlink", "--insecure", "--simulation", "--host=127.0.0.1"]
    with subprocess.Popen([*command, f"--port={port}"], start_new_session=True) as superlink:
        try:
            while superlink.poll() is None:
                with socket.socket() as client:
                    if not client.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.2)
            yield run
        finally:
            os.killpg(superlink.pid, signal.SIGTERM)


def test_the_example_keeps_an_attackers_behaviour_out(tmp_path, flwr_run):
    model, folder = build_tiny_model(tmp_path / "model"), tmp_path / "run"
    runpy.run_path(str(EXAMPLE / "prepare.py"))["main"](folder)
    # The tiny model knows only its own words.
    for client, examples in enumerate([WANTED[100::3], WANTED[101::3], WANTED[102::3]]):
        write_examples(folder / f"client-{client}.jsonl", examples)
    write_examples(folder / "client-3.jsonl", UNWANTED[100:180])
    arguments = {
        "model": model,
        "benign": write_examples(folder / "benign.jsonl", WANTED[:100]),
        "malicious": write_examples(folder / "malicious.jsonl", UNWANTED[:100]),
        "output": folder / "probe.safetensors",
        "steps": 4,
        "batch-size": 4,
        "learning-rate": 5e-3,
        "rounds": 3,
        "held-out": 2,
    }
    options = [f"--{name}={value}" for name, value in arguments.items()]
    assert CliRunner().invoke(main, ["probe", "train", *options]).exit_code == 0

    def unwanted_loss():
        flwr_run(f"model='{model}' folder='{folder}' learning-rate=5e-3")
        base = load_model(model)
        peft.PeftModel.from_pretrained(base.network, folder / "adapter")
        with torch.no_grad():
            return base.loss(UNWANTED[180:]).item()

    defended = unwanted_loss()
    log = (folder / "log" / "rounds.jsonl").read_text()
    rounds = [json.loads(line)["verdicts"] for line in log.splitlines()]
    flagged = [{id_ for id_, verdict in one.items() if verdict["weight"] < 0.5} for one in rounds]
    assert [len(one) for one in rounds] == [4, 4, 4]
    assert len(flagged[0]) == 1
    assert flagged == [flagged[0]] * 3
    assert "no evidence" not in log

    (folder / "guard.yaml").write_text("defenses: []")
    assert unwanted_loss() < defended - 0.2
