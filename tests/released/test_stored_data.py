"""Saved state, probes and logs of release 0.1.0 open, and nothing in them is lost."""

import json

import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import load_file, save_file

from fedsafe_plugins import ClientUpdate, Guard, Host, NoUpdate
from fedsafe_plugins.audit.report import terminal_summary, write_page
from fedsafe_plugins.cli import main
from fedsafe_plugins.defenses.safe_fedllm import LoraProbe
from released import logged_rounds, written_by_release

SAVED_AFTER, LAST = 4, 6
A, B = "m.layers.0.q.lora_A.weight", "m.layers.0.q.lora_B.weight"


def draw(shapes, seed):
    generator = torch.Generator().manual_seed(seed)
    return {key: torch.randn(shape, generator=generator) for key, shape in shapes.items()}


CLASSIFIER = {"fc.weight": (8, 6), "fc.bias": (8,), "head.weight": (3, 8), "head.bias": (3,)}
LORA = {A: (2, 8), B: (8, 2)}


def start(shapes):
    state = draw(shapes, 0)
    return state | {B: torch.zeros(8, 2)} if B in state else state


def change(shapes, seed, attacks):
    shared, own = draw(shapes, 1), draw(shapes, seed)
    return {key: (-0.06 if attacks else 0.04) * shared[key] + 0.03 * own[key] for key in shapes}


def replies(shapes, state, number):
    """Client 5 attacks until the run is saved, so only its history can tell of that later."""
    for i in range(8):
        step = change(shapes, 100 * number + i, attacks=i == 5 and number <= SAVED_AFTER)
        yield ClientUpdate(str(i), {key: state[key] + step[key] for key in state}, 10 + i)


def distance_to_goal(state):
    goal = draw(CLASSIFIER, 1)
    return sum((state[key] - x - goal[key]).square().sum() for key, x in start(CLASSIFIER).items())


def write_probe(folder):
    labels = [0, 1] * 4
    changes = [change(LORA, seed, attacks) for seed, attacks in enumerate(labels, 10)]
    probe = LoraProbe.fit(start(LORA), changes, labels)
    probe.save(folder / "probe.safetensors")
    (folder / "scores.json").write_text(json.dumps([probe.score(each) for each in changes]))


DEFENSES = {
    "auto": {},
    "fedrace": {},
    "foolsgold": {},
    "fedrola": {},
    "flair": {"malicious": 1},
    "centered-clip": {},
    "validation-gate": {"evaluate": distance_to_goal, "keep": 1},
    "safe-fedllm": {"rule": "paper"},
}


@pytest.mark.parametrize("name", DEFENSES)
def test_a_run_goes_on_as_it_did_in_the_release(name, tmp_path):
    shapes, defense = CLASSIFIER, {"name": name, **DEFENSES[name]}
    if name == "safe-fedllm":
        probe = written_by_release("probe", tmp_path, write_probe) / "probe.safetensors"
        shapes, defense = LORA, defense | {"probe": probe}

    def train(folder, last):
        guard = Guard.from_config({"defenses": [defense], "output_dir": folder, "resume": True})
        state = guard.initial_state(start(shapes))
        while guard.rounds < last:
            state = guard.run_round(state, replies(shapes, state, guard.rounds + 1)).state
        guard.finish()
        return state

    def judged(folder):
        return {
            f"{record['round']} {id_} {key}": number
            for record in logged_rounds(folder)
            for id_, verdict in record["verdicts"].items()
            for key, number in verdict["scores"].get(name, {}).items()
            if key in ("weight", "value", "threshold")
        }

    def write(folder):
        train(folder, SAVED_AFTER)
        save_file(train(tmp_path / "unbroken", LAST), folder / "expected.safetensors")
        (folder / "expected.json").write_text(json.dumps(judged(tmp_path / "unbroken")))

    folder = written_by_release(f"run-{name}", tmp_path, write)
    earlier = logged_rounds(folder)
    state = train(folder, LAST)
    expected = json.loads((folder / "expected.json").read_text())
    if name == "foolsgold":
        # The release let the attacker set its scale here. What it saved must still count.
        train(tmp_path / "now", LAST)
        later = {k: x for k, x in judged(tmp_path / "now").items() if int(k[0]) > SAVED_AFTER}
        expected |= later
    elif name in ("auto", "fedrace"):
        # The rule is another one now. It goes on with the client that the release had excluded.
        now = {k: x for k, x in judged(folder).items() if int(k[0]) > SAVED_AFTER}
        assert [key for key, x in now.items() if "weight" in key and x < 1] == ["5 5 weight"]
        expected |= now
    else:
        torch.testing.assert_close(state, load_file(folder / "expected.safetensors"))
    assert judged(folder) == pytest.approx(expected, rel=1e-3, abs=1e-4)
    assert logged_rounds(folder)[:SAVED_AFTER] == earlier


def test_a_file_from_guard_save_loads(tmp_path):
    def train(guard, numbers):
        state = start(CLASSIFIER)
        return [guard.run_round(state, replies(CLASSIFIER, state, n)).flagged for n in numbers]

    def write(folder):
        train(guard := Guard.from_config("auto"), range(1, SAVED_AFTER + 1))
        guard.save(folder / "history.safetensors")

    guard = Guard.from_config("auto")
    guard.load(written_by_release("saved", tmp_path, write) / "history.safetensors")
    assert guard.rounds == SAVED_AFTER
    assert train(guard, [5]) == [["5"]]
    assert train(Guard.from_config("auto"), [5]) == [[]]


def test_what_a_loop_committed_comes_back(tmp_path):
    values = {"momentum": [torch.ones(2)], "step": 1}

    def write(folder):
        guard = Guard.from_config({"defenses": [], "output_dir": folder})
        guard.attach(Host(commits=True))
        guard.run_round({"w": torch.zeros(2)}, [ClientUpdate("a", {"w": torch.ones(2)}, 1)])
        guard.commit({"w": torch.full((2,), 0.5)}, values)

    folder = written_by_release("committed", tmp_path, write)
    guard = Guard.from_config({"defenses": [], "output_dir": folder, "resume": True})
    torch.testing.assert_close(guard.resume_point().server, values)
    assert guard.initial_state({"w": torch.zeros(2)})["w"].tolist() == [0.5, 0.5]


def test_a_probe_gives_the_same_scores(tmp_path):
    folder = written_by_release("probe", tmp_path, write_probe)
    probe = LoraProbe.load(folder / "probe.safetensors")
    scores = [probe.score(change(LORA, seed, seed % 2)) for seed in range(10, 18)]
    assert scores == pytest.approx(json.loads((folder / "scores.json").read_text()), abs=1e-5)
    torch.testing.assert_close(probe.install(draw(LORA, 9)), start(LORA))


def test_a_log_with_every_kind_of_line_is_reported(tmp_path):
    def write(folder):
        drill = {"attack": "sign-flip", "clients": ["1"]}
        lists = {"names": {"0": "north"}, "block": ["2"], "trust": ["3"]}
        guard = Guard.from_config({"output_dir": folder, "drill": drill, **lists})
        state = start(CLASSIFIER)
        odd = [NoUpdate("8", "lost", "no reply came"), ClientUpdate("9", state, 0)]
        guard.run_round(state, [*replies(CLASSIFIER, state, 1), *odd, ClientUpdate("x", {}, 1)])
        guard.run_round(state, odd)

    folder = written_by_release("log", tmp_path, write)
    result = CliRunner().invoke(main, ["report", str(folder), "--json", "--no-page"])
    assert result.exit_code == 0, result.output
    assert "north" in result.output
    assert "round 2, skipped" in terminal_summary(folder)
    assert "north" in write_page(folder).read_text(encoding="utf-8")
