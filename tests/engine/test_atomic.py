"""Replacing a file that another program has open, with Windows' refusal simulated."""

import os
from types import SimpleNamespace

import pytest

from fedsafe_plugins import FedSafeError
from fedsafe_plugins.storage import atomic


@pytest.fixture
def target(tmp_path):
    (tmp_path / "state").write_bytes(b"old")
    return tmp_path / "state"


def hold_open(monkeypatch, platform, seconds):
    """Refuse to replace files until `seconds` have been waited. Returns the waits."""
    waits, replace = [], os.replace

    def refusing(source, target):
        if sum(waits) < seconds:
            raise PermissionError(13, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", refusing)
    monkeypatch.setattr(atomic, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(atomic, "time", SimpleNamespace(sleep=waits.append))
    return waits


def test_a_brief_reader_is_waited_for(target, monkeypatch):
    hold_open(monkeypatch, "win32", seconds=2)
    atomic.write_atomically(target, b"new")
    assert target.read_bytes() == b"new"


@pytest.mark.parametrize(("platform", "waited"), [("win32", 10), ("linux", 0)])
def test_a_lasting_refusal_leaves_the_old_file(platform, waited, target, monkeypatch):
    waits = hold_open(monkeypatch, platform, seconds=60)
    with pytest.raises(FedSafeError, match="Access is denied"):
        atomic.write_atomically(target, b"new")
    assert round(sum(waits)) == waited
    assert list(target.parent.iterdir()) == [target]
    assert target.read_bytes() == b"old"
