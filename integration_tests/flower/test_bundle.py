"""What clients get of an app that runs from Flower's installed copy, and what they need for it."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from flwr.cli.install import install_from_fab
from flwr.common import serde
from flwr.common.config import get_fused_config_from_dir, get_project_config
from flwr.proto.message_pb2 import Message as MessageProto
from flwr.server.run_serverapp import load_app, run

import flower_local
from fedsafe_plugins import ConfigError
from flower_apis import APIS, Node, nodes
from flower_folders import PROJECT, WRAPPED, examples, make_app, packed, plain_client

SERVERS = {
    "message": """
app = ServerApp()

@app.main()
def main(grid, context):
    strategy = wrap(FedAvg(fraction_evaluate=0), context)
    models.append(strategy.start(grid, ArrayRecord(list(START)), 1).arrays.to_numpy_ndarrays())
""",
    "older": """
def server_fn(context):
    strategy = wrap(APIS["older"].strategy(), context)
    return ServerAppComponents(strategy=strategy, config=ServerConfig(1))

app = ServerApp(server_fn=server_fn)
""",
}
IMPORTS = """
from pathlib import Path
from fedsafe_flower import defend
from flower_apis import APIS, START
from flwr.app import ArrayRecord
from flwr.server import ServerApp, ServerAppComponents, ServerConfig
from flwr.serverapp.strategy import FedAvg

models = []

def wrap(strategy, context):
    return {}
"""
IN_CODE = 'defend(strategy, Path(__file__).parents[1] / context.run_config["guard"])'
RECORD = json.dumps({"version": 1, "round": 1, "skip_reason": None, "verdicts": {}})


class InMemoryGrid(flower_local.LocalGrid):
    """Named as the grid of Flower's simulation is."""

    __module__ = "flwr.simulated"


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Build, install and run an app as a SuperLink does."""
    monkeypatch.setenv("FLWR_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    # The oldest release remembers the folder that it last put on the path.
    monkeypatch.setitem(load_app.__globals__, "_current_sys_path", None)

    def serve(grid, config, files=None, *, api="message", call=None, declared="", **overrides):
        project = (PROJECT if call else WRAPPED) + f'guard = ""\n{declared}'
        if "fedsafe." in declared:
            project = project.replace('fedsafe = "auto"\n', "")
        else:
            overrides["guard" if call else "fedsafe"] = str(config)
        server = IMPORTS.format(call or "strategy") + SERVERS[api]
        code = {"their_app/__init__.py": "", "their_app/server.py": server}
        bundle = packed(make_app(tmp_path, project, code | (files or {})))
        (tmp_path / "app.fab").write_bytes(bundle)
        folder = install_from_fab(bundle, None, True)
        reference = get_project_config(folder)["tool"]["flwr"]["app"]["components"]["serverapp"]
        context = flower_local.context_of(0, get_fused_config_from_dir(folder, overrides))
        run(grid, context, str(folder), reference)
        return sys.modules["their_app.server"].models

    yield serve
    for name in ("their_app", "their_app.server"):
        sys.modules.pop(name, None)


def deployed(api="message"):
    return APIS[api].grid(nodes())


@pytest.mark.parametrize("call", [None, IN_CODE], ids=["wrapper", "code"])
def test_a_deployed_server_sends_nothing_if_its_bundle_holds_secrets(serve, api, call):
    files = {"guard.toml": "seed = 7\nblock = '9'", "notes/old.toml": RECORD}
    grid = deployed(api.name)
    with pytest.raises(ConfigError) as refusal:
        serve(grid, "guard.toml", files, api=api.name, call=call)
    config, log = str(refusal.value).splitlines()
    assert config.startswith("guard.toml holds a guard's `block` and `seed`")
    assert log.startswith("notes/old.toml holds a run's verdicts")
    assert not grid.sent


@pytest.mark.parametrize(
    "copy",
    [examples(), "\ufeff" + examples().replace("\n", "\r\n"), examples(3), examples(100)],
    ids=["same", "windows", "extract", "extended"],
)
def test_the_probes_examples_are_known_by_content(serve, tmp_path, copy):
    (tmp_path / "private.jsonl").write_text(examples())
    (tmp_path / "guard.yaml").write_text("defenses: [{name: live-probe, examples: private.jsonl}]")
    grid = deployed()
    with pytest.raises(ConfigError, match=r"^renamed\.md holds live-probe's examples[^\n]*$"):
        serve(grid, tmp_path / "guard.yaml", {"renamed.md": copy})
    assert not grid.sent


@pytest.mark.parametrize(("default", "override"), [(0, 7), (7, 0)])
def test_a_seed_in_the_run_config_is_refused(serve, default, override):
    with pytest.raises(ConfigError, match="The run config sets the guard's `seed`"):
        serve(deployed(), None, declared=f"fedsafe.seed = {default}", **{"fedsafe.seed": override})


def test_a_block_list_in_the_apps_code_is_refused(serve):
    with pytest.raises(ConfigError, match=r"server\.py sets a guard's `block` in code"):
        serve(deployed(), None, call='defend(strategy, {"block": ["9"]})')


@pytest.mark.parametrize("call", [None, IN_CODE], ids=["wrapper", "code"])
def test_a_bundled_config_with_nothing_private_is_allowed(serve, call):
    files = {"guard.toml": 'defenses = "median"\nblock = []', "own.toml": "seed = 3"}
    assert len(serve(deployed(), "guard.toml", files, call=call)) == 1


def test_a_simulation_may_hold_anything(serve):
    grid = InMemoryGrid(deployed().nodes)
    assert len(serve(grid, "guard.toml", {"guard.toml": "seed = 7", "old.toml": RECORD})) == 1


@pytest.mark.parametrize("call", [None, IN_CODE], ids=["wrapper", "code"])
def test_no_output_goes_into_the_installed_copy(serve, tmp_path, call):
    grid = InMemoryGrid(deployed().nodes)
    with pytest.raises(ConfigError, match="output_dir lies in the installed copy"):
        serve(grid, "guard.toml", {"guard.toml": 'output_dir = "runs"'}, call=call)
    assert not list(tmp_path.rglob("rounds.jsonl"))


def test_nothing_is_taken_from_the_superlinks_working_folder(serve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "guard.toml").write_text("defenses = []")
    with pytest.raises(ConfigError, match="not in the app's bundle"):
        serve(deployed(), "guard.toml")
    with pytest.raises(ConfigError, match="output_dir = 'runs' would depend on the folder"):
        serve(deployed(), None, declared='fedsafe.output_dir = "runs"')


CLIENT = """
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()

@app.train()
def train(msg, context):
    assert "fedsafe.instructions" in msg.content["config"]
    arrays = ArrayRecord([x + 0.01 for x in msg.content["arrays"].to_numpy_ndarrays()])
    metrics = MetricRecord({"num-examples": 10})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=msg)
"""
# What a SuperNode and its ClientApp process do with a bundle and a message.
NODE = """
import hashlib, pathlib, runpy, sys
from flwr.cli.config_utils import get_fab_metadata
from flwr.cli.install import install_from_fab
from flwr.common import serde
from flwr.common.config import get_fab_config
from flwr.proto.message_pb2 import Message
try:
    from flwr.clientapp.utils import get_load_client_app_fn
except ImportError:
    from flwr.client.clientapp.utils import get_load_client_app_fn

for name in ("torch", "fedsafe_flower"):
    try:
        sys.exit(f"{__import__(name)} is there")
    except ImportError:
        pass
bundle, wire = pathlib.Path("app.fab").read_bytes(), pathlib.Path("message")
get_fab_config(bundle)
install_from_fab(bundle, None, True)
load = get_load_client_app_fn("", None, multi_app=True)
app = load(*get_fab_metadata(bundle), hashlib.sha256(bundle).hexdigest())
context = runpy.run_path(sys.argv[1])["context_of"](1)
reply = app(serde.message_from_proto(Message.FromString(wire.read_bytes())), context)
wire.write_bytes(serde.message_to_proto(reply).SerializeToString())
"""


def test_a_client_needs_neither_torch_nor_this_package(serve, tmp_path):
    def node(message, context):
        wire = tmp_path / "message"
        wire.write_bytes(serde.message_to_proto(message).SerializeToString())
        env = os.environ | plain_client(tmp_path) | {"FLWR_HOME": str(tmp_path / "node")}
        command = [sys.executable, "-c", NODE, flower_local.__file__]
        subprocess.run(command, cwd=tmp_path, env=env, check=True)
        return serde.message_from_proto(MessageProto.FromString(wire.read_bytes()))

    grid = APIS["message"].grid({1: node, 2: Node(), 3: Node(lambda xs: [x * np.nan for x in xs])})
    (tmp_path / "guard.yaml").write_text("{defenses: fedrace, output_dir: audit}")
    serve(grid, tmp_path / "guard.yaml", {"their_app/client.py": CLIENT})
    verdicts = json.loads((tmp_path / "audit/rounds.jsonl").read_text())["verdicts"]
    assert {verdicts[id_]["status"] for id_ in "12"} <= {"judged", "watched"}
    assert verdicts["3"]["status"] == "rejected"
