"""`fedsafe init` and `fedsafe doctor` on Flower apps."""

import json
import re
import sys

import pytest
import tomlkit
from click.testing import CliRunner

from fedsafe_plugins.cli import main
from flower_folders import PROJECT, WRAPPED, bundled, examples, make_app, snapshot

DEFENDING = "from fedsafe_flower import defend as guard\napp = guard(strategy, {})\n"
LIVE_PROBE = "defenses: [{name: live-probe, examples: %s, model: some/model, lora_alpha: 8}]\n"


def fedsafe(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, result.output


def problems(app, *options):
    before = snapshot(app)
    code, output = fedsafe("doctor", app, *options)
    found = re.findall(r"^problem: (.*)", output, re.MULTILINE)
    assert code == bool(found)
    assert snapshot(app) == before
    assert "their_app" not in sys.modules
    return found


def settings(app):
    return tomlkit.parse((app / "pyproject.toml").read_text()).unwrap()["tool"]["flwr"]["app"]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_init_changes_three_lines_and_is_safe_to_repeat(tmp_path, newline):
    app = make_app(tmp_path, PROJECT.replace("\n", newline))
    (app / "pyproject.toml").chmod(0o640)
    before = snapshot(app)
    _, preview = fedsafe("init", app, "--dry-run")
    assert snapshot(app) == before
    code, output = fedsafe("init", app)
    assert code == 0
    assert output.splitlines()[:-1] == preview.splitlines()[:-1]
    assert '+serverapp = "fedsafe_flower.serverapp:app"  # the server' in output
    expected = WRAPPED.replace("\n", newline).encode()
    assert snapshot(app) == before | {"pyproject.toml": expected}
    assert (app / "pyproject.toml").stat().st_mode & 0o777 == 0o640
    assert fedsafe("init", app)[1].startswith("Nothing to change.")
    assert problems(app) == []


COMPONENTS = 'serverapp = "their_app.server:app"\nclientapp = "their_app.client:app"\n'
HEAD = '[project]\nname = "theirs"\nversion = "1"\n[tool.flwr.app]\npublisher = "them"\n'
INLINE = COMPONENTS.strip().replace("\n", ", ")
PLAIN = f"[tool.flwr.app.components]\n{COMPONENTS}"


@pytest.mark.parametrize(
    "layout",
    [
        PLAIN,
        PLAIN.strip(),
        f"{PLAIN}[tool.flwr.app.config.model]\nwidth = 3\n",
        f"{PLAIN}[tool.flwr.app.config]\nmodel.width = 3\n[tool.flwr.app.config.data]\nn = 1\n",
        f"{PLAIN}[tool.other]\nx = 1\n[tool.flwr.app.config]\nn = 1\n[tool.flwr.federations]\n",
        f"[tool.flwr.app.config]\nn = 1\n[tool.other]\n{PLAIN}[tool.flwr.app.config.data]\nn = 1\n",
        f"components = {{ {INLINE} }}\nconfig = {{ n = 1 }}\n",
        f"config.n = 1\nconfig.m = 2\n{PLAIN}",
        f'{PLAIN}[tool.flwr.app.config]\nfedsafe.defenses = "krum"\nn = 1\nfedsafe.seed = 1\n',
        f'{PLAIN}[tool.flwr.app.config]\n"fedsafe.mode" = "monitor"\n',
        f'{PLAIN}[tool.flwr.app.config.fedsafe]\nmode = "monitor"\n',
        f'{PLAIN}[tool.flwr.app.config]\nfedsafe = "krum"  # ours\n',
    ],
)
def test_init_takes_any_layout_and_changes_nothing_else(tmp_path, layout):
    app = make_app(tmp_path, HEAD + layout)
    expected = settings(app)
    kept = {key: x for key, x in expected.get("config", {}).items() if "fedsafe" not in key}
    expected["config"] = {**kept, "fedsafe": "median", "fedsafe-serverapp": "their_app.server:app"}
    expected["components"]["serverapp"] = "fedsafe_flower.serverapp:app"
    assert fedsafe("init", app, "--config", "median")[0] == 0
    assert settings(app) == expected


def test_init_finishes_a_half_done_set_up_and_keeps_its_config(tmp_path):
    app = make_app(tmp_path, PROJECT + 'fedsafe.defenses = "median"\n')
    [problem] = problems(app)
    assert "would run undefended: nothing reads its fedsafe keys" in problem
    fedsafe("init", app)
    assert settings(app)["config"]["fedsafe"] == {"defenses": "median"}
    assert problems(app) == []


@pytest.mark.parametrize("name", ["guard.yaml", "conf/gu[a]rd.toml"])
def test_init_keeps_private_files_out_and_points_at_the_originals(tmp_path, name):
    config = {
        "guard.yaml": LIVE_PROBE % "private.jsonl" + "seed: 7\noutput_dir: runs\n",
        "conf/gu[a]rd.toml": 'seed = 7\noutput_dir = "runs"\n[[defenses]]\nname = "live-probe"\n'
        'examples = "../private.jsonl"\nmodel = "some/model"\nlora_alpha = 8\n',
    }[name]
    files = {name: config, "private.jsonl": examples(), "data/copy.jsonl": examples(), "a.toml": ""}
    app = make_app(tmp_path, files={**files, ".gitignore": "old\r\nunended"})
    assert fedsafe("init", app, "--config", app / name)[0] == 0
    assert settings(app)["config"]["fedsafe"] == str(app / name)
    ignored = (app / ".gitignore").read_bytes()
    assert ignored.startswith(b"old\r\nunended\r\n")
    assert ignored.count(b"\n") == ignored.count(b"\r\n")
    (app / "later").mkdir()
    (app / "later/rounds.jsonl").write_text("{}")
    assert {file for file in bundled(app) if not file.endswith(".py")} == {
        "pyproject.toml",
        "a.toml",
    }
    assert problems(app) == []
    assert fedsafe("init", app, "--config", app / name)[1].startswith("Nothing to change.")


def test_init_takes_the_readmes_trial_config(tmp_path):
    app = make_app(tmp_path)
    assert fedsafe("init", app, "--config", "{mode: monitor, output_dir: runs/trial}")[0] == 0
    assert problems(app) == []
    assert "runs/trial" in (app / "pyproject.toml").read_text()


def test_a_config_with_nothing_private_stays_in_the_bundle_until_it_gets_a_secret(tmp_path):
    app = make_app(tmp_path, files={"guard.toml": 'defenses = "median"\nseed = 0\n'})
    fedsafe("init", app, "--config", app / "guard.toml")
    assert settings(app)["config"]["fedsafe"] == "guard.toml"
    assert problems(app) == []
    (app / "guard.toml").write_text('block = ["7"]\n')
    [problem] = problems(app)
    assert problem.startswith("guard.toml holds a guard's `block`")
    fedsafe("init", app)
    assert "guard.toml" not in bundled(app)
    assert problems(app) == []


def test_init_leaves_an_app_that_calls_defend_unwrapped(tmp_path):
    record = json.dumps({"round": 1, "skip_reason": None, "verdicts": {}})
    files = {"their_app/server.py": DEFENDING.format('"median"'), "old.toml": record}
    app = make_app(tmp_path, files=files)
    assert "old.toml holds a run's verdicts" in problems(app)[0]
    fedsafe("init", app)
    assert (app / "pyproject.toml").read_text() == PROJECT
    assert problems(app) == []


@pytest.mark.parametrize(
    ("project", "files", "options", "message"),
    [
        ("[project]\n", {}, [], "[tool.flwr.app]"),
        ("[[[", {}, [], "Flower can't read"),
        (PROJECT, {}, ["--config", "medain"], "Did you mean 'median'"),
        (PROJECT, {}, ["--config", "nowhere.yaml"], "Can't read"),
        (PROJECT.replace(".server", ".gone"), {}, [], "no module their_app.gone"),
        (PROJECT, {"their_app/server.py": DEFENDING}, ["--config", "krum"], "calls defend()"),
        (WRAPPED, {"their_app/server.py": DEFENDING}, [], "both the wrapper and"),
        (PROJECT + "fedsafe.seed = 4\n", {}, [], "sets the guard's `seed`"),
    ],
)
def test_init_refuses_and_changes_nothing(tmp_path, project, files, options, message):
    app = make_app(tmp_path, project, files)
    before = snapshot(app)
    code, output = fedsafe("init", app, *options)
    assert (code, snapshot(app)) == (1, before)
    assert message in output


def wrapped(config):
    return WRAPPED.replace('fedsafe = "auto"', config)


PAPER = {"guard.toml": '[[defenses]]\nname = "fedrace"\nrule = "paper"\n'}
HELPER = {"their_app/client.py": "from .helper import reply\napp = 1\n"}
CALLING = "import fedsafe_flower as ff\nreply = ff.{}()\n"


@pytest.mark.parametrize(
    ("project", "files", "messages"),
    [
        (PROJECT, {"their_app/unused.py": DEFENDING}, ["would run undefended"]),
        (PROJECT, {"their_app/server.py": "app = 1  # fedsafe_flower.defend(s)"}, ["undefended"]),
        (WRAPPED.replace("fedsafe-serverapp", "other"), {}, ["set fedsafe-serverapp to"]),
        (WRAPPED.replace("server:app", "server:ap"), {}, ["their_app.server has no ap"]),
        (WRAPPED, {"their_app/client.py": "app = ("}, ["doesn't parse"]),
        (WRAPPED, {"their_app/server.py": DEFENDING}, ["both the wrapper and a defend() call"]),
        (wrapped('fedsafe = "guard.toml"'), PAPER, ["fedrace needs evidence"]),
        (
            wrapped('fedsafe = "guard.toml"'),
            PAPER | HELPER | {"their_app/helper.py": CALLING.format("reply_with_evidence")},
            [],
        ),
        (
            wrapped('fedsafe = "flshield"'),
            HELPER | {"their_app/helper.py": CALLING.format("recording")},
            ["never sends it", "never answers"],
        ),
        (
            wrapped('fedsafe = "flshield"'),
            {
                "their_app/server.py": "import flwr.server.strategy\napp = 1",
                "their_app/client.py": "from fedsafe_flower import *\napp = answer()",
            },
            ["second exchange with clients, which Flower's older API lacks"],
        ),
        (
            wrapped('fedsafe.Block = "7"\nfedsafe.names.7 = "a"\nfedsafe.output-dir = "runs"'),
            {},
            ["sets the guard's `block` and `names`", "output-dir = 'runs' would depend"],
        ),
        (wrapped('fedsafe = "g.toml"'), {"g.toml": 'output_dir = "a"'}, ["installed copy"]),
        (
            wrapped('fedsafe = "g.toml"'),
            {"g.toml": "defenses = []", ".gitignore": "g.toml"},
            ["not in the app's bundle"],
        ),
        (
            PROJECT,
            {"their_app/server.py": DEFENDING.format("{'defenses': 'krum', 'seed': 5}")},
            ["sets a guard's `seed` in code"],
        ),
        (
            PROJECT + 'fedsafe = "krum"\n',
            {"their_app/server.py": DEFENDING.format("config='g.toml'"), "g.toml": "seed = 0"},
            ["'g.toml' would depend", "Nothing reads"],
        ),
        (
            PROJECT + 'fedsafe = "krum"\n',
            {"their_app/server.py": DEFENDING.format("context.run_config['fedsafe']")},
            [],
        ),
        (
            wrapped('fedsafe = "medain"').replace(".client", ".gone"),
            {"old.toml": 'defenses = []\nblock = "7"', "own.toml": "seed = 3\nnames = ['cat']"},
            ["no module their_app.gone", "Did you mean 'median'", "old.toml holds"],
        ),
    ],
)
def test_the_doctor_names_each_half_done_set_up(tmp_path, project, files, messages):
    found = problems(make_app(tmp_path, project, files))
    assert len(found) == len(messages), found
    assert all(message in problem for message, problem in zip(messages, found, strict=True))


@pytest.mark.parametrize(("name", "count"), [("loss", 0), ("lost", 1)])
def test_a_function_that_the_config_names_is_found_and_not_imported(tmp_path, name, count):
    config = f'[[defenses]]\nname = "validation-gate"\nevaluate = "their_app.task:{name}"\n'
    files = {"guard.toml": config, "their_app/task.py": "def loss(state): ...\nraise SystemExit"}
    assert len(problems(make_app(tmp_path, wrapped('fedsafe = "guard.toml"'), files))) == count


@pytest.mark.parametrize(
    ("project", "files", "message"),
    [
        (WRAPPED, {}, "Clients need nothing new"),
        (WRAPPED, {"their_app/__init__.py": "import fedsafe_flower"}, "each client would need it"),
        (WRAPPED.replace('"flwr"', '"fedsafe_plugins[flower]"'), {}, "Remove it there"),
    ],
)
def test_the_doctor_says_what_clients_must_install(tmp_path, project, files, message):
    code, output = fedsafe("doctor", make_app(tmp_path, project, files))
    assert code == 0
    assert message in output
