"""Patches that can be undone, the check at the end of a run, and tested versions."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from fedsafe_plugins import ConfigError, FedSafeError, Guard, Installation, check_version
from small_rounds import ZERO, five


class Base:
    def step(self, x):
        return x + 1


class Derived(Base):
    pass


def doubled(original, *args):
    return 2 * original(*args)


def test_wrapping_is_undone_on_modules_classes_and_instances():
    module, instance = SimpleNamespace(step=abs, limit=1), Base()
    installation = Installation("Toy")
    for owner in (module, Derived, instance, module):
        installation.wrap(owner, "step", doubled)
    installation.replace(module, "limit", 2)
    assert (module.step(-1), Derived().step(1), instance.step(2), Base().step(1)) == (4, 4, 6, 2)
    installation.uninstall()
    installation.uninstall()
    assert vars(module) == {"step": abs, "limit": 1}
    assert "step" not in {**vars(Derived), **vars(instance)}


def test_one_guard_at_a_time():
    with pytest.raises(ConfigError, match="already installed"), Installation("Toy"):
        Installation("Toy")
    Installation("Toy").uninstall()


def test_a_block_must_guard_a_round_unless_it_is_a_client():
    guard = Guard.from_config([])
    with pytest.raises(FedSafeError, match="no round guarded"), Installation("Toy"):
        pass
    with pytest.raises(FedSafeError, match="no round guarded"), Installation("Toy") as server:
        server.act_as_server(guard)
    with Installation("Toy") as client:
        client.act_as_client()
    with Installation("Toy") as server:
        server.act_as_server(guard)
        guard.run_round(ZERO, five())


def test_a_process_that_guarded_no_round_exits_with_an_error_and_loses_nothing(tmp_path):
    script = (
        "import atexit; atexit.register(print, 'handler'); import fedsafe_plugins; "
        "fedsafe_plugins.Installation('Toy'); file = open('unflushed', 'w'); file.write('kept')"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (1, "handler\n")
    assert "no round guarded" in result.stderr
    assert (tmp_path / "unflushed").read_text() == "kept"


@pytest.mark.parametrize(
    ("found", "tested"),
    [("1.9.0", False), ("1.23.0", True), ("1.42.3+cpu", True), ("1.43.0rc1", False), ("2", False)],
)
def test_an_untested_version_is_named(monkeypatch, caplog, found, tested):
    monkeypatch.setattr("fedsafe_plugins.hosting.versions.version", lambda _: found)
    check_version("toy", "1.23", "1.42")
    assert (f"toy 1.23 to 1.42, and this is {found}" in caplog.text) != tested
    if not tested:
        with pytest.raises(ConfigError, match=r"Install toy==1\.42"):
            check_version("toy", "1.23", "1.42", refuse=True)
