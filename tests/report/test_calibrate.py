import json
import random
from pathlib import Path

import pytest
import torch
import yaml
from click.testing import CliRunner
from report_support import HOSTILE_IDS, eventful, record, suspicious, verdict, write_log

from fedsafe_plugins import ClientUpdate, Guard, Plugin, Score, hookimpl
from fedsafe_plugins.cli import main
from released import FOLDER, logged_rounds

QUIET = {f"site-{i}": [0.1, 0.2 + i / 20] * 20 for i in range(5)}
NOISY = {f"site-{i}": [0.5, 0.6, 0.7, 1.0 + i / 20] * 10 for i in range(5)}


def rounds(values, mode="monitor", first=1):
    """From each client's suspicions, or whole verdicts, in order of rounds."""
    return [
        record(
            number,
            {
                id_: x if isinstance(x, dict) else suspicious(x)
                for id_, x in zip(values, row, strict=True)
            },
            mode,
        )
        | {"version": 2}
        for number, row in enumerate(zip(*values.values(), strict=True), first)
    ]


def calibrate(run, *options):
    return CliRunner().invoke(main, ["calibrate", str(run), *options])


@pytest.fixture
def advise(tmp_path):
    def advise(values, *options):
        write_log(tmp_path, rounds(values) if isinstance(values, dict) else values)
        result = calibrate(tmp_path, "--json", *options)
        assert result.exit_code == 0, result.output
        return json.loads(result.output)

    return advise


def at(result, threshold):
    return next(row for row in result["thresholds"] if row["threshold"] == threshold)


def named(result):
    return [client["id"] for client in result["look_into"]]


def test_a_quiet_run_keeps_the_default(advise):
    result = advise(QUIET)
    assert (result["recommended"], result["look_into"], result["warnings"]) == (1.0, [], [])
    assert yaml.safe_load(result["config"]) == {"defenses": [{"name": "auto", "threshold": 1.0}]}
    assert len(result["notes"]) == 1


def test_a_noisy_run_gets_the_lowest_threshold_that_meets_the_aim(advise):
    result = advise(NOISY)
    # The noisiest site reaches exactly 1.2, which a threshold of 1.2 flags.
    assert (result["recommended"], named(result)) == (1.3, [])
    assert at(result, 1.2)["clients"] == [{"id": "site-4", "flagged": 10, "rounds": 40}]
    assert "'site-4' in 10 of 40 rounds" in result["why"]
    assert "assumes that these clients are honest" in result["warnings"][0]


@pytest.mark.parametrize(
    ("sites", "spikes", "expected"), [(1, 2, 1.0), (1, 3, 1.5), (4, 2, 1.0), (5, 2, 1.5)]
)
def test_both_parts_of_the_aim_count(advise, sites, spikes, expected):
    """Of 800 replies 8 may be flagged, and 2 of one client's 40."""
    values = {str(i): [1.45] * spikes * (i < sites) + [0.1] * 40 for i in range(20)}
    result = advise({id_: each[:40] for id_, each in values.items()}, "--all-honest")
    assert result["recommended"] == expected


@pytest.mark.parametrize(
    "attack",
    [[1.3] * 40, [0.2] * 30 + [2.0] * 10, [0.2] * 38 + [2.5] * 2, [1e308] * 40],
    ids=["steady", "late", "rare", "huge"],
)
@pytest.mark.parametrize("attackers", [1, 5])
def test_attackers_do_not_raise_the_threshold(advise, attack, attackers):
    bad = {f"bad-{i}": attack for i in range(attackers)}
    result = advise(QUIET | bad)
    assert (result["recommended"], named(result)) == (1.0, list(bad))
    assert result["look_into"][0]["reasons"] == ["auto: its direction is odd"]


def test_the_operator_says_who_is_honest_or_bad(advise):
    values = QUIET | {"odd": [1.42] * 40, "worse": [1.2, 2.5] * 20}
    assert advise(values)["recommended_if_honest"] == 2.6
    result = advise(values, "--honest", "site-0, odd")
    assert (result["recommended"], named(result)) == (1.5, ["worse"])
    assert "lets through replies that the default flags" in result["warnings"][0]
    result = advise(values, "--all-honest", "--bad", "worse", "--bad", "site-0")
    assert (result["recommended"], at(result, 1.5)["flagged"]["bad"]) == (1.5, 20)
    assert "'worse'" in result["warnings"][0]
    assert "'site-0'. List them under `block`" in result["warnings"][1]


def test_drilled_blocked_trusted_and_rejected_replies_are_not_honest_evidence(advise):
    blocked = verdict(0.0, scores={"operator": {"weight": 0.0}})
    others = {
        "drilled": [0.1] * 10 + [suspicious(x, drilled=True) for x in (0.9, 1.6)] * 10 + [3] * 10,
        "blocked": [3.0] * 20 + [blocked] * 20,
        "trusted": [suspicious(3.0) | {"weight": 1.0, "flagged": False}] * 40,
        "broken": [verdict(0.0, "rejected"), verdict(status="lost")] * 20,
    }
    result = advise(QUIET | others, "--all-honest", "--threshold", "0.5")
    assert result["replies"] == {"honest": 210, "look_into": 0, "bad": 0, "drilled": 20}
    assert result["recommended"] == 1.0
    assert [at(result, x)["flagged"]["drilled"] for x in (0.5, 1.0, 2.0)] == [20, 10, 0]
    assert "catches only 10 of 20 drilled" in result["warnings"][0]


def test_a_short_or_enforced_run_gets_a_note(advise):
    short, enforced = advise(rounds(QUIET, "enforce")[:3])["notes"]
    assert "too short" in short
    assert "enforcing in 3 of 3 rounds" in enforced
    assert "No reply can be taken as honest" in advise({"a": [2.0]}, "--bad", "a")["why"]


def test_the_table_says_what_a_guard_would_have_flagged(tmp_path):
    class Auto(Plugin):
        threshold: float

        @hookimpl
        def score_clients(self, changes):
            return {
                id_: Score(float(x < self.threshold), "", x, self.threshold, signals={"size": x})
                for id_, x in zip(changes.ids, changes.norms.tolist(), strict=True)
            }

    def flagged(threshold, **config):
        guard = Guard.from_config({"defenses": [Auto(threshold=threshold)], **config})
        sizes = [0.25, 0.5, 1.0, 1.5, 2.5]
        replies = [ClientUpdate(str(x), {"w": torch.tensor([x])}, 1) for x in sizes]
        return guard.run_round({"w": torch.zeros(1)}, replies).flagged

    flagged(1.0, mode="monitor", output_dir=tmp_path)
    for row in json.loads(calibrate(tmp_path / "rounds.jsonl", "--json").output)["thresholds"]:
        assert [client["id"] for client in row["clients"]] == flagged(row["threshold"])


def test_a_released_log_is_refused_and_its_continuation_is_used(advise):
    released = FOLDER / "0.1.0/run-auto"
    assert "Release 0.1.0 wrote this log" in calibrate(released).output
    result = advise(logged_rounds(released) + rounds(QUIET, first=5))
    assert (result["rounds"], result["replies"]["honest"], named(result)) == (40, 200, [])
    assert "leaves out 4 rounds" in result["notes"][-1]


PAPER_RULE = verdict(scores={"fedrace": {"weight": 1.0, "value": 3.0, "threshold": 9.0}})


@pytest.mark.parametrize(
    ("records", "options", "message"),
    [
        (eventful(), [], "no scores from auto or fedrace to calibrate. It was scored by fence."),
        (rounds({"a": [PAPER_RULE]}), [], "Only its hardened rule"),
        (rounds(QUIET), ["--defense", "fedrace"], "no scores from fedrace"),
        (rounds(QUIET), ["--honest", "Site-4"], "Did you mean 'site-4'?"),
        (rounds(QUIET), ["--honest", "site-1", "--bad", "site-1"], "both --honest and --bad"),
        (rounds(QUIET), ["--threshold", "nan"], "above 0"),
        ([], [], "no finished round"),
    ],
)
def test_a_refusal_says_why(tmp_path, records, options, message):
    result = calibrate(write_log(tmp_path, records), *options)
    assert result.exit_code
    assert message in result.output


def test_hostile_ids_stay_text_and_can_be_named(advise, tmp_path):
    values = {id_: [suspicious(2.0, reasons=[id_])] for id_ in HOSTILE_IDS}
    values |= {f"plain-{i}": [0.1] for i in range(30)}
    assert set(named(advise(values))) == set(HOSTILE_IDS)
    assert "7 " not in named(advise(values, "--bad", "7\\u{20}"))
    for id_ in HOSTILE_IDS:
        write_log(tmp_path, rounds({id_: values[id_], "plain": [0.1], "odd": [2.5], "also": [0.1]}))
        lines = calibrate(tmp_path, "--honest", "odd").output.split("\n")
        assert all(line.isprintable() and len(line) < 200 for line in lines)


def test_thousands_of_seldom_seen_clients_fit_on_a_screen(advise, tmp_path):
    draw = random.Random(0)

    def reply(id_):
        return suspicious(draw.uniform(1.2, 3) if id_ % 10 == 0 else draw.uniform(0, 0.5))

    sampled = [draw.sample(range(5000), 200) for _ in range(30)]
    result = advise(
        [record(n, {str(i): reply(i) for i in ids}, "monitor") for n, ids in enumerate(sampled, 1)]
    )
    assert result["recommended"] == 1.0
    assert set(named(result)) == {str(i) for ids in sampled for i in ids if i % 10 == 0}
    assert len(calibrate(tmp_path).output.splitlines()) < 50


def test_the_docs_name_every_key(advise):
    docs = (Path(__file__).parents[2] / "docs" / "report.md").read_text(encoding="utf-8")
    result = advise(QUIET | {"bad": [2.0] * 40})
    keys = {*result, *result["replies"], *result["look_into"][0], *result["thresholds"][0]}
    assert [key for key in keys if f"`{key}`" not in docs] == []
