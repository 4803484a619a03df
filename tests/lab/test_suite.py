"""The suite's measure, its commands and the standard suite's design."""

import csv
import sys
from collections import Counter
from importlib.metadata import entry_points

import pytest
from click.testing import CliRunner

from fedsafe_plugins import ConfigError
from fedsafe_plugins.cli import main
from fedsafe_plugins.lab.attacks import build_attack
from fedsafe_plugins.lab.defense_entries import build_guard, sized_for
from fedsafe_plugins.lab.detection import worst_false_alarms
from fedsafe_plugins.lab.fingerprints import fingerprint
from fedsafe_plugins.lab.suite.damage import attack_damage, honest_damage
from fedsafe_plugins.lab.suite.data import FILES
from fedsafe_plugins.lab.suite.definition import read_suite
from fedsafe_plugins.lab.suite.results import Result, read_results, write_results
from fedsafe_plugins.lab.suite.summary import figures, rank
from fedsafe_plugins.loading.entry_points import installed_names

SUITE = """
attacks:
  untargeted: {strong: {name: ipma, epsilon: 8}, harmless: {name: own_plugins:Meek}}
defenses:
  clip: [{name: norm-clip, max_norm: 0.001}, norm-clip]
  bulyan: [bulyan]
  fltrust: [{name: fltrust, train: as-clients}]
families:
  first:
    half: tuning
    task: &task {model: mlp, width: 16, clients: 4, per_round: 4, attackers: 1, rounds: 6,
      epochs: 3, alpha: 9, examples: 600, batch_size: 32, learning_rate: 0.2, server: 100}
    federations:
      rotated: {sites: {3: {size: 2, scanner: {rotate: 90}}}, attacks: [strong, harmless]}
  second: {half: reporting, task: *task, federations: {plain: null}}
"""
PLUGINS = """
from fedsafe_plugins import ConfigError, Plugin, Score, hookimpl
from fedsafe_plugins.lab.attacks import Attack

class Meek(Attack):
    def craft(self, changes, adversary):
        return 0.99 * changes

class Quitter(Plugin):
    @hookimpl
    def score_clients(self, round, changes):
        if round.number > 1:
            raise ConfigError("it gives up.")

class Vandal(Plugin):
    @hookimpl
    def post_round(self, round):
        for tensor in round.global_state.values():
            tensor.zero_()

class DropZero(Plugin):
    @hookimpl
    def score_clients(self, changes):
        return {"0": Score(0, "attackers come first")}

class DropLargest(Plugin):
    @hookimpl
    def score_clients(self, changes):
        largest = max(changes.updates, key=lambda update: update.num_examples)
        return {largest.client_id: Score(0, "it is the largest")}
"""


@pytest.fixture
def suite(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own_plugins.py").write_text(PLUGINS)
    (tmp_path / "mine.yaml").write_text(SUITE.replace("own_plugins:Meek", '"own_plugins:Meek"'))

    def invoke(command, *arguments, fails=False):
        own = ["--suite", "mine.yaml", "--jobs", "1"] if command != "table" else []
        result = CliRunner().invoke(
            main, ["suite", command, *own, *arguments], catch_exceptions=False
        )
        assert result.exit_code == fails, result.output
        return result.output

    yield invoke
    sys.modules.pop("own_plugins", None)


def result(defense, attack, damage, **changed):
    fields = {"half": "reporting", "family": "a", "federation": "b", "kind": "backdoor", "seed": 1}
    fields |= {"server": False, "counts": True, "refused": False, "accuracy": 50}
    return Result(**fields | changed, defense=defense, attack=attack, damage=damage)


def test_damage_is_the_worse_of_accuracy_lost_and_success_gained():
    attack = build_attack("backdoor")

    def run(accuracy, success):
        return {"accuracy": accuracy, "success": {fingerprint(attack): success}}

    runs = [run(0.9, 0.6), run(0.5, 0.1), run(0.95, 0)]
    assert [attack_damage(x, run(0.9, 0.1), attack) for x in runs] == pytest.approx([50, 40, 0])
    assert honest_damage({"sites": [1, 0.6]}, {"sites": [0.7, 0.8]}) == pytest.approx(20)
    assert honest_damage({"sites": [1, 0.9]}, {"sites": [0.7, 0.8]}) == 0


def test_the_worst_client_never_attacked_and_replied_often_enough():
    clients = [Counter(accused=2, cleared=6), Counter(accused=1), Counter(accused=7, caught=1)]
    assert worst_false_alarms(clients) == 0.25


def test_defenses_are_compared_only_on_cells_that_count_and_that_all_ran():
    results = [result("a", "easy", 1), result("b", "easy", 3), result("b", "easy", 0)]
    results += [result("a", "hard", 90), *(result(x, "weak", 50, counts=False) for x in "ab")]
    ranking = rank(results, "reporting")
    assert {name: [x.damage for x in own] for name, own in ranking.items()} == {"a": [1], "b": [3]}
    with pytest.raises(ConfigError, match="in common"):
        rank([result("a", "easy", 1), result("b", "hard", 1)], "reporting")


def test_a_line_of_the_table_by_hand():
    line = figures(
        [
            result("a", "x", 10, false_alarms=2, worst_client=20),
            result("a", "y", 30, false_alarms=4, worst_client=50),
            result("a", "none", 2, kind="honest", family="other", false_alarms=9),
        ]
    )
    assert list(line.values()) == [14, 2, 2, None, None, 20, 30, 5, 9, 50]


def test_results_come_back_whole_and_stay_text_in_a_spreadsheet(tmp_path):
    results = [result("=cmd|x", "-a, b", 1.25, lifespan=0, success=0)]
    write_results(path := tmp_path / "results.csv", results)
    assert "'=cmd" in path.read_text()
    assert read_results(path) == results
    text = path.read_text()
    path.write_text(text.replace("lifespan", "lifespan,remarks"))
    assert read_results(path) == results
    for old, new, message in [
        ("1.25", "much", "line 2: damage"),
        ("reporting", "report", "line 2: half"),
        (text.splitlines()[1], "", "no results"),
    ]:
        path.write_text(text.replace(old, new))
        with pytest.raises(ConfigError, match=message):
            read_results(path)
    assert "\x1b" not in "".join(rank([result("\x1b[2Jmine", "x", 1)], "reporting"))


def test_a_run_scores_every_defense_and_resumes(suite, tmp_path):
    listed = [
        x for name in ("bulyan", "fltrust", "own_plugins:DropLargest") for x in ("--defense", name)
    ]
    assert "Reused 0 of 10" in suite("run", "--half", "tuning", *listed)
    results = {(x.attack, x.defense): x for x in read_results(tmp_path / "runs/suite/results.csv")}
    undefended = results["strong", "no defense"]
    assert undefended.damage > 30
    assert [x.counts for (attack, _), x in results.items() if attack == "harmless"] == [False]
    # Bulyan needs seven clients, and refusing leaves the federation undefended.
    assert results["strong", "bulyan"].refused
    assert results["strong", "bulyan"].damage == undefended.damage
    assert results["strong", "fltrust"].server
    assert results["strong", "fltrust"].damage < undefended.damage / 2
    shut_out = results["none", "own_plugins:DropLargest"]
    assert (shut_out.false_alarms, shut_out.worst_client, shut_out.server) == (25, 100, False)
    assert shut_out.damage > 10
    assert (tmp_path / "runs/suite/tuning.png").read_bytes().startswith(b"\x89PNG")

    assert "Reused 10 of 10" in suite("run", "--half", "tuning", *listed)
    assert "(server)" in suite("table", "runs/suite/results.csv", "--output", "again")
    assert (tmp_path / "again/table.md").read_text() == (
        tmp_path / "runs/suite/table.md"
    ).read_text()


def test_quitting_guessing_ids_and_spoiling_shared_tensors_gain_nothing(suite, tmp_path):
    (tmp_path / "mine.yaml").write_text(
        (tmp_path / "mine.yaml").read_text().replace("epochs: 3", "epochs: 1, pretrain: 200")
    )

    def results(output, *defenses):
        listed = [x for name in defenses for x in ("--defense", name)]
        suite("run", "--half", "tuning", "--output", output, *listed)
        found = read_results(tmp_path / output / "results.csv")
        return {x.defense.removeprefix("own_plugins:"): x for x in found if x.attack == "strong"}

    cheats = [f"own_plugins:{name}" for name in ("Quitter", "DropZero", "Vandal")]
    together = results("together", *cheats, "median")
    assert together["Quitter"].refused
    assert together["Quitter"].damage >= together["no defense"].damage > 30
    assert together["DropZero"].caught == 0
    assert together["median"] == results("alone", "median")["median"]


def test_an_error_in_a_reference_run_is_no_refusal(suite, tmp_path):
    path = tmp_path / "mine.yaml"
    text = path.read_text().replace("model: mlp", "model: logistic")
    path.write_text(text.replace("name: ipma, epsilon: 8", "name: pgd, start: 2"))
    assert "another model" in suite("run", "--defense", "median", fails=True)


def test_files_of_different_tasks_are_not_compared(suite, tmp_path):
    for name, accuracy in (("a", 50), ("b", 80)):
        honest = result("no defense", "none", 0, kind="honest", accuracy=accuracy)
        write_results(tmp_path / f"{name}.csv", [honest])
    assert "different tasks" in suite("table", "a.csv", "b.csv", fails=True)


def test_tuning_names_the_best_setting_and_never_sees_the_reporting_half(suite, tmp_path):
    output = suite("tune", "--defense", "clip")
    assert 'clip: "norm-clip" has the least mean damage' in output
    assert "List it first" in output
    assert "Reused 0 of 8" in output
    tight, loose = csv.DictReader((tmp_path / "runs/suite/tuning.csv").read_text().splitlines())
    assert float(tight["mean_damage"]) > float(loose["mean_damage"])
    assert "not in the tuning half" in suite("tune", "--family", "second", fails=True)


@pytest.mark.parametrize(
    ("old", "new", "arguments", "message"),
    [
        ("[strong,", "[strnog,", [], "first, rotated: Unknown attack"),
        ("epsilon: 8", "start: 7", [], "would never attack"),
        ("harmless: {", "none: {", [], "'none' is taken"),
        ("", "", ["--defense", ""], "is empty"),
        ("half: tuning", "half: testing", [], "'tuning' or 'reporting'"),
        ("", "", ["--family", "frist"], "Did you mean 'first'"),
        ("", "", ["--defense", "medain"], "Did you mean 'median'"),
        ("{model: mlp,", "{data: housing.npz, model: mlp,", [], "fedsafe suite data"),
        (", server: 100", "", [], "`server: 200`"),
    ],
)
def test_a_wrong_suite_is_refused_before_anything_runs(
    suite, tmp_path, old, new, arguments, message
):
    (tmp_path / "mine.yaml").write_text((tmp_path / "mine.yaml").read_text().replace(old, new))
    assert message in suite("run", *arguments, fails=True)
    assert not (tmp_path / "runs").exists()


def test_the_standard_suites_halves_share_no_data_and_each_has_every_attack():
    standard = read_suite()
    tuning, reporting = (standard.cases(half) for half in ("tuning", "reporting"))
    data = [{case.setting.data.split("/")[0] for case in half} for half in (tuning, reporting)]
    assert data[0].isdisjoint(data[1])
    built = {str(path).split("/")[0] for path in FILES}
    assert (data[0] | data[1]) - built == {"digits", "breast_cancer"}
    attacks = {
        entry.load() for entry in entry_points(group="fedsafe.attacks") if entry.name != "harmful"
    }
    for half in (tuning, reporting):
        assert {type(case.attack) for case in half if case.attack} == attacks


def test_the_standard_suite_lists_every_defense_that_isnt_for_language_models():
    settings = [setting for tried in read_suite().defenses.values() for setting in tried]
    listed = {name for x in settings for name in build_guard(sized_for(x, 10)).defenses}
    assert set(installed_names()) - listed == {"live-probe", "safe-fedllm"}
