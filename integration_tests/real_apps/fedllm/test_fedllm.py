"""FedML's FedLLM as its scripts start it: a launcher and its child for each party, over gRPC."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import mkdtemp

import pytest
import yaml
from results import Results, report
from tiny_tasks import NEW, loss_of

from tiny_llm import UNWANTED, write_examples

FEDSAFE = Path(sys.executable).with_name("fedsafe")
ROUNDS = 3
TIMEOUT = 600
LEARNING_RATE = 1e-2
SETTINGS = {
    "backend": "GRPC",
    "using_gpu": False,
    "dataset_name": None,
    "test_dataset_size": 2,
    "max_seq_length": 64,
    "response_template": "### Response:",
    "comm_round": ROUNDS,
    "local_max_steps": 8,
    "learning_rate": LEARNING_RATE,
    "warmup_steps": 0,
    "gradient_checkpointing": False,
    "report_to": "none",
    "save_safetensors": False,
    # Only the first and last rounds are saved, so the server's get_model_params() is stale.
    "save_frequency": 100,
}
EDITS = {
    # FedML calls its vendor at start-up, and has no setting against that.
    "main(args=_parse_args(fedml.init()))": (
        "fedml.core.mlops.fetch_config = lambda *_: None; "
        "main(args=_parse_args(fedml.init(check_env=False)))"
    ),
    # The adapters that FedLLM itself saves after aggregation are empty, with or without a guard.
    "fedml_runner.run()": 'fedml_runner.run(); model.save_pretrained(args.output_dir + "/trained")',
}


class FedLLM:
    def __init__(self, source, scratch, language_model):
        self._scratch, self._model = scratch, language_model
        self._app = shutil.copytree(source, scratch / "app", ignore=lambda *_: ["assets"])
        script = self._app / "run_fedllm.py"
        for old, new in EDITS.items():
            assert old in script.read_text()
            script.write_text(script.read_text().replace(old, new))

    def run(self, config=None, attacker=None, silos=4):
        """The `attacker` trains on spoilers, ten times as fast. No `config` means unguarded."""
        folder = Path(mkdtemp(dir=self._scratch))
        port = _write_addresses(folder / "addresses.csv", silos + 1)
        shared = dict.fromkeys(["client_num_in_total", "client_num_per_round", "worker_num"], silos)
        shared |= {
            "grpc_ipconfig_path": str(folder / "addresses.csv"),
            "model_name_or_path": str(self._model),
            "output_dir": str(folder),
        }
        with ExitStack() as stack:

            def start(rank, **own):
                examples = UNWANTED[80:120] if rank == attacker else NEW[40 + rank :: silos]
                data = write_examples(folder / f"data-{rank}.jsonl", examples)
                if rank == attacker:
                    own["learning_rate"] = 10 * LEARNING_RATE
                own["dataset_path"] = own["client_dataset_path"] = str(data)
                # One silo is launched too. The others show that they need nothing of ours.
                guarded = config is not None and rank <= 1
                return self._start(stack, folder, rank, shared | own, guarded)

            server = start(0, fedsafe={**(config or {}), "output_dir": str(folder / "log")})
            # A silo gives up at once if its server isn't there yet.
            _wait(lambda: server.poll() is not None or _is_listening(port))
            parties = [server, *(start(i + 1) for i in range(silos) if server.poll() is None)]
            _wait(lambda: _has_ended([party.poll() for party in parties]))
            for rank, party in enumerate(parties):
                assert not party.poll(), (folder / f"output-{rank}").read_text()[-4000:]
        return Results(folder)

    def loss(self, run):
        return loss_of(self._model, run.folder / "node_0/trained", NEW[:40])

    def _start(self, stack, folder, rank, settings, guarded):
        sections = yaml.safe_load((self._app / "fedml_config/fedml_config.yaml").read_text())
        # FedML drops the names of sections, and a later key wins.
        sections["test_args"] = SETTINGS | settings
        file = folder / f"config-{rank}.yaml"
        file.write_text(yaml.safe_dump(sections, sort_keys=False))
        command = [FEDSAFE, "run"] if guarded else [sys.executable]
        command += [self._app / ("launch_fedllm.py" if guarded else "run_fedllm.py")]
        command += ["--cf", file, "--rank", str(rank), "--role", "client" if rank else "server"]
        environment = {
            "HOME": str(folder),
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_MODE": "disabled",
        }
        process = subprocess.Popen(
            command,
            cwd=self._app,
            env=os.environ | environment,
            stdout=stack.enter_context((folder / f"output-{rank}").open("w")),
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        stack.callback(_stop, process)
        return process


def _write_addresses(path, parties):
    with ExitStack() as stack:
        bound = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(parties)
        ]
        ports = [each.getsockname()[1] for each in bound]
    rows = [f"{rank},{rank},127.0.0.1,{port}\n" for rank, port in enumerate(ports)]
    path.write_text("eid,rank,grpc_server_ip,grpc_server_port\n" + "".join(rows))
    return ports[0]


def _is_listening(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def _has_ended(codes):
    """FedML has no timeouts: if one party fails, the others would wait for ever."""
    return any(codes) or None not in codes


def _wait(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def _stop(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@pytest.fixture
def fedllm(checkout, request, tmp_path):
    source = checkout("FEDML_DIR") / "python/spotlight_prj/fedllm"
    return FedLLM(source, tmp_path, request.getfixturevalue("language_model"))


def test_auto_stops_a_silo_through_the_launchers_child(fedllm):
    runs = [fedllm.run(config, attacker) for attacker in (None, 3) for config in (None, {})]
    plain, guarded, attacked, defended = report(list(map(fedllm.loss, runs)), runs)
    assert guarded < plain + 0.02
    assert attacked > plain + 0.1
    assert defended < plain + 0.03
    assert runs[3].flags[3] == ROUNDS
    assert f"fedsafe round {ROUNDS}: " in (runs[3].folder / "output-0").read_text()


def test_the_live_probe_serves_the_default_of_two_silos(fedllm, tmp_path):
    probe = {
        "name": "live-probe",
        "template": "alpaca",
        "examples": str(write_examples(tmp_path / "unwanted.jsonl", UNWANTED[:60])),
        "harmless": str(write_examples(tmp_path / "harmless.jsonl", NEW[:40])),
    }
    run = fedllm.run({"defenses": [probe]}, attacker=2, silos=2)
    report([fedllm.loss(run)], [run])
    assert run.flags == {2: ROUNDS}
