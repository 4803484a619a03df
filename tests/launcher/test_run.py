"""`fedsafe run`, on a made-up toolkit whose launcher is installed like anybody's."""

import os
import signal
import subprocess
import sys
from textwrap import dedent

import pytest

FEDSAFE_RUN = [sys.executable, "-m", "fedsafe_plugins.cli", "run"]
ADAPTER = """
from fedsafe_plugins.hosting.launcher.reports import report

def launch(config):
    import toy_kit
    toy_kit.train = lambda event="guarded": (report(event), print("config:", config))
"""
TRAIN = "from toy_kit import *; train()"


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    site = tmp_path / "site"
    (site / "toy-1.dist-info").mkdir(parents=True)
    (site / "toy-1.dist-info" / "METADATA").write_text("Name: toy\nVersion: 1\n")
    entry_points = "[fedsafe.launchers]\ntoy_kit = toy_adapter:launch\n"
    (site / "toy-1.dist-info" / "entry_points.txt").write_text(entry_points)
    (site / "toy_kit.py").write_text("def train(): print('unguarded')")
    (site / "toy_adapter.py").write_text(ADAPTER)
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.chdir(tmp_path)
    return site


def start(script, *options, arguments=(), **popen):
    with open("script.py", "w") as file:
        file.write(dedent(script))
    command = [*FEDSAFE_RUN, *options, "script.py", *arguments]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, **popen)


def run(*args, **kwargs):
    process = start(*args, **kwargs)
    out, errors = process.communicate(timeout=120)
    return process.returncode, out, errors


def test_it_attaches_before_a_star_import_and_passes_everything_on():
    script = f"import sys; print(sys.argv[1:], __name__); {TRAIN}"
    result = run(script, "--config", "median,krum", arguments=["--config", "a b", "--help"])
    assert result == (0, "['--config', 'a b', '--help'] __main__\nconfig: median,krum\n", "")


def test_nothing_is_imported_until_the_script_asks_and_the_module_keeps_its_loader():
    script = """
        import importlib.util, sys
        assert importlib.util.find_spec("toy_kit")
        assert not {"toy_kit", "toy_adapter", "fedsafe_plugins", "torch"} & set(sys.modules)
        import toy_kit
        assert type(toy_kit.__spec__.loader).__name__ == "SourceFileLoader"
        toy_kit.train()
    """
    assert run(script) == (0, "config: None\n", "")


def test_it_follows_child_interpreters_into_other_folders(tmp_path):
    (tmp_path / "guard.yaml").touch()
    script = (
        f"import subprocess, sys; subprocess.run([sys.executable, '-c', {TRAIN!r}], cwd='site')"
    )
    assert run(script, "--config", "guard.yaml")[:2] == (0, f"config: {tmp_path / 'guard.yaml'}\n")


def test_it_runs_a_program_that_starts_python():
    command = [*FEDSAFE_RUN, "env", sys.executable, "-c", TRAIN]
    assert subprocess.check_output(command, text=True) == "config: None\n"


def test_an_existing_sitecustomize_still_runs(site):
    (site / "sitecustomize.py").write_text("print('theirs'); mark = 7")
    _, out, _ = run(f"import sitecustomize; print(sitecustomize.mark); {TRAIN}")
    assert out.endswith("theirs\n7\nconfig: None\n")
    assert out.count("theirs") == 2  # the launcher's interpreter, and the script's


@pytest.mark.parametrize(
    ("events", "code"),
    [
        ([], 1),
        (["server"], 1),
        (["client"], 0),
        (["client", "server"], 1),
        (["client", "server", "guarded"], 0),
    ],
    ids=str,
)
def test_a_run_needs_a_guarded_round_unless_it_is_all_clients(events, code):
    found, _, errors = run(f"import toy_kit; [toy_kit.train(event) for event in {events}]")
    assert (found, "no round guarded" in errors) == (code, bool(code))


def test_a_child_that_escapes_the_launcher_is_an_error():
    child = f"import sys; sys.path.append('site'); {TRAIN}"
    code, out, errors = run(
        f"import subprocess, sys; subprocess.run([sys.executable, '-I', '-c', {child!r}])"
    )
    assert (code, out) == (1, "unguarded\n")
    assert "no round guarded" in errors


def test_a_launcher_that_fails_stops_the_script(site):
    (site / "toy_adapter.py").write_text("def launch(config): raise ValueError('bad config')")
    code, out, errors = run(TRAIN)
    assert (code, out) == (1, "")
    assert "bad config" in errors


def test_the_exit_code_is_the_scripts():
    assert run("raise SystemExit(42)") == (42, "", "")


def test_a_missing_program_is_named():
    result = subprocess.run([*FEDSAFE_RUN, "./absent"], capture_output=True, text=True)
    assert result.returncode == 1
    assert "Can't run './absent'" in result.stderr


def test_inherited_descriptors_reach_the_script():
    read, write = os.pipe()
    run(f"import os; os.write({write}, b'rank')", pass_fds=[write])
    os.close(write)
    with open(read) as pipe:
        assert pipe.read() == "rank"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_signals_reach_the_script(number):
    script = f"""
        import signal, sys, time
        signal.signal({number:d}, lambda *_: sys.exit(9))
        print("ready", flush=True)
        for _ in range(1000):  # Python may not look at a signal that comes just before a sleep
            time.sleep(0.1)
    """
    # A shell has background jobs ignore SIGINT, and their children inherit that.
    process = start(
        script, start_new_session=True, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)
    )
    process.stdout.readline()
    process.send_signal(number)
    process.communicate(timeout=60)
    assert process.returncode == 9


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_it_dies_of_what_the_script_died_of(number):
    assert run(f"import signal; signal.raise_signal({number:d})")[0] == -number


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can tell a child")
def test_killing_the_launcher_kills_the_script(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    process = start("import time; print('ready', flush=True); time.sleep(100)")
    process.stdout.readline()
    process.kill()
    assert process.communicate(timeout=60) == ("", "")  # the script held these pipes open


def test_a_guard_that_applied_no_round_fails_the_run():
    script = """
        import torch
        from fedsafe_plugins import Guard, Installation
        guard = Guard.from_config([])
        Installation("Toy").act_as_server(guard)
        guard.run_round({"w": torch.zeros(1)}, [])
    """
    code, _, errors = run(script)
    assert code == 1
    assert "Error: All 1 rounds were skipped" in errors
