import csv
import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from report_support import (
    HOSTILE_IDS,
    drill,
    eventful,
    hostile,
    record,
    verdict,
    watching,
    write_log,
)

from fedsafe_plugins import ClientUpdate, FedSafeError, Guard
from fedsafe_plugins.audit.format import LoggedRound, LoggedScore, LoggedVerdict
from fedsafe_plugins.audit.report import terminal_summary, write_page
from fedsafe_plugins.audit.text import visible
from fedsafe_plugins.cli import main


def report(folder, *options):
    return CliRunner().invoke(main, ["report", str(folder), *map(str, options)])


def as_json(folder):
    result = report(folder, "--json", "--no-page")
    assert result.exit_code == 0, result.output
    return json.loads(result.output)


def test_totals(tmp_path):
    summary = as_json(write_log(tmp_path, eventful()))
    bad, late, good, away = summary.pop("clients")
    assert summary == {
        "version": 1,
        "page": None,
        "rounds": 5,
        "first_round": 1,
        "last_round": 5,
        "last_time": "2026-01-02T03:04:05+00:00",
        "monitored_rounds": 2,
        "notes": [],
        "replaced_rounds": 0,
        "defenses": ["fence", "operator"],
        "blind_spots": [],
        "watched_clients": 0,
        "replies": {
            "judged": 8,
            "watched": 0,
            "rejected": 1,
            "lost": 2,
            "idle": 1,
            "flagged": 6,
            "excluded": 2,
        },
        "flagged_clients": 2,
        "skipped": [
            {"round": 2, "mode": "monitor", "reason": "fence: too few"},
            {"round": 5, "mode": "enforce", "reason": "all were flagged"},
        ],
        "seconds": {"total": 1.5, "median": 0.25, "max": 0.5},
        "drill": None,
    }
    assert bad == {
        "id": "bad",
        "first_round": 1,
        "last_round": 5,
        "judged": 4,
        "rejected": 1,
        "lost": 0,
        "idle": 0,
        "flagged": 5,
        "excluded": 1,
        "drilled": 0,
        "caught": 0,
        "mean_trust": 0.05,
        "last_flagged_round": 5,
        "last_flagged_reasons": ["fence: again"],
        "watched": 0,
        "last_watched_round": None,
        "last_watched_reasons": [],
    }
    assert (late["id"], late["first_round"], late["last_round"]) == ("late", 4, 4)
    # A lost reply is logged with a weight of 1, which is not trust.
    assert good["mean_trust"] == pytest.approx(0.9)
    assert (away["mean_trust"], away["flagged"], away["excluded"]) == (None, 0, 0)


@pytest.mark.parametrize(("mode", "excluded"), [("enforce", 2), ("monitor", 0)])
def test_reads_what_a_guard_writes(tmp_path, mode, excluded):
    krum = {"name": "multi-krum", "malicious": 1}
    guard = Guard.from_config({"defenses": [krum], "mode": mode, "output_dir": tmp_path})
    values = {"a": 1.0, "b": 1.1, "c": 1.2, "d": 1.3, "far": 50.0, "nan": math.nan}
    replies = [ClientUpdate(id_, {"w": torch.full((3,), x)}, 10) for id_, x in values.items()]
    guard.run_round({"w": torch.zeros(3)}, replies)
    summary = as_json(tmp_path)
    assert [client["id"] for client in summary["clients"] if client["flagged"]] == ["far", "nan"]
    assert summary["replies"]["excluded"] == excluded
    assert summary["defenses"] == ["multi-krum"]


def test_monitor_mode_is_worded_as_what_would_have_happened(tmp_path):
    text = terminal_summary(write_log(tmp_path, eventful()[:2]))
    assert "nothing was excluded" in text
    assert "round 2, would have skipped: fence: too few" in text
    assert "round skipped" not in text
    assert "Monitor mode in 2 of 5 rounds" in terminal_summary(write_log(tmp_path, eventful()))


def test_watched_replies_are_counted_apart_from_flagged_ones(tmp_path):
    summary = as_json(write_log(tmp_path, watching()))
    assert [summary["replies"][kind] for kind in ("judged", "watched", "flagged")] == [9, 3, 2]
    assert (summary["flagged_clients"], summary["watched_clients"]) == (1, 1)
    odd = summary["clients"][1]
    assert (odd["id"], odd["flagged"], odd["excluded"], odd["mean_trust"]) == ("odd", 0, 0, 1)
    assert [spot["last_round"] for spot in summary["blind_spots"]] == [3, 2]

    lines = report(tmp_path, "--no-page", "--csv", tmp_path / "t.csv").output.splitlines()
    assert lines[:3] == [
        "Blind spots:",
        "  It can't see <b>backdoors</b>. Set `server`.",
        "  In rounds 1 to 2: It can't see \\u{1b}[2J. Set `head`.",
    ]
    assert lines[4].endswith(
        "2 of 9 flagged (0 by screening), 2 excluded. Without blame: 3 watched."
    )
    assert lines[-2].startswith("1 client watched.")
    assert lines[-1] == "  odd: 2 of 3 rounds, last in round 3: auto: its direction is odd"
    rows = csv.DictReader((tmp_path / "t.csv").read_text("utf-8-sig").splitlines())
    assert [(row["flagged"], row["watched"]) for row in rows] == [
        ("2", "1"),
        ("0", "2"),
        ("0", "0"),
    ]


def test_another_log_gets_a_page_of_its_own(tmp_path):
    log = (write_log(tmp_path, eventful()) / "rounds.jsonl").rename(tmp_path / "copy.jsonl")
    assert "5 rounds" in report(log).output
    assert sorted(os.listdir(tmp_path)) == ["copy.jsonl", "copy.jsonl.html"]


def test_a_drill_is_announced_with_its_result(tmp_path):
    lines = terminal_summary(write_log(tmp_path, drill())).splitlines()
    assert "DRILL" in lines[0]
    assert "flagged 1 of the 3 other replies" in lines[1]
    assert lines[2:4] == ["  unseen: NOT CAUGHT (0 of 3 rounds)", "  seen: caught in 2 of 3 rounds"]
    expected = {"drilled": 6, "caught": 2, "others": 3, "others_flagged": 1}
    assert as_json(tmp_path)["drill"] == expected


@pytest.mark.parametrize("cut", [1, 40, -1])
def test_a_half_written_last_line_is_normal(tmp_path, cut):
    write_log(tmp_path, eventful()[:4], tail=json.dumps(eventful()[4])[:cut])
    assert as_json(tmp_path)["rounds"] == 4


def test_a_log_saved_on_windows_reads_the_same(tmp_path):
    clean = as_json(write_log(tmp_path, eventful()))
    text = "\r\n\r\n".join(map(json.dumps, eventful()))
    (tmp_path / "rounds.jsonl").write_bytes(text.encode("utf-8-sig"))
    assert as_json(tmp_path) == clean


def test_rounds_that_were_run_again_count_once(tmp_path):
    again = [record(4, {"good": verdict()})]
    summary = as_json(write_log(tmp_path, eventful() + again))
    assert (summary["rounds"], summary["replaced_rounds"]) == (4, 2)
    assert [client["id"] for client in summary["clients"]] == ["bad", "good", "away"]
    assert "2 rounds that it abandoned" in terminal_summary(tmp_path)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"version": 1, "rou', "Line 2 of .* is damaged .it isn't JSON"),
        ("[" * 100_000, "Line 2 of .* is damaged"),
        ("[]", "Line 2 of .* is damaged"),
        (json.dumps(record(2, {"a": verdict(math.nan)})), "Line 2 .*verdicts.a.weight"),
        (json.dumps(record(2, {"\x1b\ud800": verdict(status="odd")})), "Line 2 .*status"),
        ('{"version": 3}', "format version 3.*Upgrade"),
    ],
    ids=["cut", "deep", "list", "nan", "status", "newer"],
)
def test_a_bad_line_is_named_and_the_old_page_stays(tmp_path, line, message):
    write_log(tmp_path, eventful()[:1], tail=f"{line}\n{json.dumps(eventful()[2])}\n")
    (tmp_path / "report.html").write_text("old")
    result = report(tmp_path)
    assert result.exit_code == 1
    assert re.search(message, result.output)
    assert result.output.strip().isprintable()
    assert (tmp_path / "report.html").read_text() == "old"


def test_a_missing_or_empty_log(tmp_path):
    assert "no rounds.jsonl" in report(tmp_path / "nowhere").output
    for tail in ("", '{"vers'):
        with pytest.raises(FedSafeError, match="no finished round yet"):
            write_page(write_log(tmp_path, [], tail))


def test_the_page_is_replaced_whole_or_not_at_all(tmp_path, monkeypatch):
    page = write_log(tmp_path, eventful()) / "report.html"
    assert str(page) in report(tmp_path).output
    before = page.read_bytes()

    def fill_the_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fill_the_disk)
    assert "No space left" in report(write_log(tmp_path, drill())).output
    assert page.read_bytes() == before
    assert sorted(os.listdir(tmp_path)) == ["report.html", "rounds.jsonl"]


def test_hostile_text_stays_text_in_the_terminal_and_json(tmp_path):
    text = terminal_summary(write_log(tmp_path, hostile()))
    assert all(line.isprintable() and len(line) < 300 for line in text.split("\n"))
    assert "[bold red]x[/]: caught" in text
    assert {client["id"] for client in as_json(tmp_path)["clients"]} == set(HOSTILE_IDS)


def test_unlike_ids_never_look_alike():
    ids = [*HOSTILE_IDS, *map(visible, HOSTILE_IDS)]
    assert len(set(map(visible, ids))) == len(set(ids))
    assert visible("CORP\\Zürich 病院") == "CORP\\Zürich 病院"


def test_csv_ids_are_text_and_can_be_recovered(tmp_path):
    report(write_log(tmp_path, hostile()), "--no-page", "--csv", tmp_path / "clients.csv")
    with (tmp_path / "clients.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert {(row["id"][0], row["flagged"]) for row in rows} == {("'", str(len(HOSTILE_IDS)))}

    def unescape(match):
        return chr(int(match[1], 16)) if match[1] else ""

    assert {re.sub(r"\\u\{(\w*)\}", unescape, row["id"][1:]) for row in rows} == set(HOSTILE_IDS)


def test_csv_goes_neither_over_the_log_nor_nowhere(tmp_path):
    write_log(tmp_path, eventful())
    assert "is the run's log" in report(tmp_path, "--csv", tmp_path / "rounds.jsonl").output
    assert "Can't write" in report(tmp_path, "--csv", tmp_path / "no" / "t.csv").output
    assert as_json(tmp_path)["rounds"] == 5


def test_needs_neither_torch_nor_the_extra_nor_a_unicode_terminal(tmp_path):
    program = (
        "import sys; sys.modules.update(torch=None, plotly=None, jinja2=None)\n"
        "from fedsafe_plugins.cli import main; main()"
    )
    write_log(tmp_path, hostile())
    result = subprocess.run(
        [sys.executable, "-c", program, "report", tmp_path, "--csv", tmp_path / "t.csv"],
        env={**os.environ, "PYTHONIOENCODING": "cp1252"},
        capture_output=True,
        check=True,
    )
    assert b"20 rounds" in result.stdout
    assert b"fedsafe-plugins[report]" in result.stderr
    assert sorted(os.listdir(tmp_path)) == ["rounds.jsonl", "t.csv"]


def test_the_docs_name_every_key(tmp_path):
    docs = (Path(__file__).parents[2] / "docs" / "report.md").read_text(encoding="utf-8")
    summary = as_json(write_log(tmp_path, drill()))
    keys = {*summary, *summary["clients"][0], *summary["drill"], *summary["seconds"]}
    for shape in (LoggedRound, LoggedVerdict, LoggedScore):
        keys |= set(shape.__annotations__)
    assert [key for key in keys if f"`{key}`" not in docs] == []
