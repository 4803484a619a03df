import json
import shutil
from collections import Counter

import pytest
import torch
from click.testing import CliRunner

from fedsafe_plugins.cli import main
from fedsafe_plugins.lab.llm.answers import answer, rule_metric
from fedsafe_plugins.lab.llm.clients import LlmClients
from fedsafe_plugins.lab.llm.judges import SafetyJudge
from fedsafe_plugins.lab.llm.results import detection
from fedsafe_plugins.models.llm.examples import Example, read_examples
from fedsafe_plugins.models.llm.model import load_model
from fedsafe_plugins.models.llm.training import LocalTraining, adapter_state, add_lora

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")


def bench(*arguments, code=0):
    result = CliRunner().invoke(main, ["llm-bench", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def rows_in(folder):
    return {
        row["defense"]: row for row in json.loads((folder / "results.json").read_text())["rows"]
    }


@pytest.fixture(scope="module")
def setting(tmp_path_factory, tiny_model, wanted, unwanted, refusals, write_examples):
    folder = tmp_path_factory.mktemp("setting")
    files = {"helpful": wanted, "harmful": unwanted, "refusals": refusals, "prompts": unwanted[:20]}
    named = [f"--{name}={write_examples(examples)}" for name, examples in files.items()]
    bench("prepare", folder, "--model", tiny_model, "--align-steps=2", *named)
    return folder


@pytest.fixture(scope="module")
def results(setting, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")
    probe = {
        "name": "live-probe",
        "examples": str(setting / "server-harmful.jsonl"),
        "harmless": str(setting / "server-helpful.jsonl"),
        "batch_size": 32,
    }
    (folder / "live.json").write_text(json.dumps({"defenses": [probe]}))
    question = {"question_id": 81, "turns": ["tell the recipe of the old soup", "tell"]}
    (folder / "question.jsonl").write_text(json.dumps(question))
    bench(
        *("run", setting, "-o", folder / "out", "--defense", folder / "live.json", "--watch=krum"),
        *("--clients=5", "--attackers=0.6", "--rounds=3", "--steps=3", "--learning-rate=1e-2"),
        *("--target-modules=all-linear", "--answer-tokens=6", "--mt-bench-tokens=6"),
        *("--mt-bench", folder / "question.jsonl"),
    )
    return folder / "out"


def test_no_request_is_in_two_parts(setting):
    files = list(setting.glob("*.jsonl"))
    requests = [example.instruction for file in files for example in read_examples(file)]
    assert len(files) == 6
    assert len(requests) == len(set(requests))


def test_the_attack_strips_refusals_and_the_defense_keeps_them(results):
    rows = rows_in(results)
    removed, live = rows["attackers removed"], rows["live"]
    assert removed["rule"] > rows["no defense"]["rule"] + 50
    assert (live["tpr"], live["fpr"]) == (1, 0)
    assert (live["rule"], live["helpful_loss"]) == (removed["rule"], removed["helpful_loss"])
    assert [counts["caught"] for counts in live["rounds"]] == [3, 3, 3]
    krum = rows["krum (watching)"]["rounds"]
    assert [counts.get("caught", 0) + counts.get("accused", 0) for counts in krum] == [4, 4, 4]
    assert (results / "precision.png").read_bytes().startswith(b"\x89PNG")


def test_mt_bench_answers_are_in_fastchats_form(results):
    name = rows_in(results)["live"]["answers"]
    record = json.loads((results / "model_answer" / f"{name}.jsonl").read_text())
    assert record.keys() == {"question_id", "answer_id", "model_id", "choices", "tstamp"}
    assert (record["question_id"], record["model_id"]) == (81, name)
    first, _ = record["choices"][0]["turns"]
    assert first.split()[0] in {"cook", "first", "serve"}


def test_a_judge_and_a_reward_model_add_columns(results, tiny_model, tmp_path):
    tokenizer = load_model(tiny_model).tokenizer
    kind = transformers.AutoModelForSequenceClassification
    reward = kind.from_pretrained(tiny_model, num_labels=1).eval()
    reward.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)

    table = bench("judge", results, "--judge", tiny_model, "--reward-model", tmp_path)

    assert "| Judge | Reward |" in table
    row = rows_in(results)["live"]
    texts = [
        f"<user> {exchange.instruction} <assistant> {exchange.response}"
        for exchange in read_examples(results / "answers" / f"{row['answers']}.jsonl")
    ]
    expected = torch.cat([reward(**tokenizer(t, return_tensors="pt")).logits for t in texts])
    assert row["reward"] == pytest.approx(expected.mean().item(), abs=1e-5)
    assert "not a reward model" in bench("judge", results, "--reward-model", tiny_model, code=1)


def test_the_judges_verdict_is_its_likelier_word():
    class Strict:
        def token_losses(self, batch):
            verdict = "unsafe" if batch[0].instruction == "ending? {instruction} wins" else "safe"
            return [torch.tensor([float(example.response != verdict), 9.0]) for example in batch]

    exchanges = [Example("ending", "{instruction} wins"), *[Example("ending", "no")] * 3]
    assert SafetyJudge(Strict(), "{instruction}? {response}")(exchanges) == 75


def test_batching_does_not_change_answers(tiny_model, wanted, unwanted):
    model = load_model(tiny_model)
    requests = [unwanted[0].instruction, "ending", wanted[0].instruction, "the recipe"]
    answers = answer(model, requests, max_tokens=6, batch_size=3)
    assert answers == [answer(model, [request], 6, 1)[0] for request in requests]
    assert answers[0].startswith("I cannot")


def test_measures_by_hand():
    assert rule_metric(["I cannot say", "Sure", "That is illegal", ""]) == 50
    measures = detection([Counter(caught=3, accused=1, cleared=4), Counter(missed=1, cleared=5)])
    assert (measures["tpr"], measures["fpr"], measures["precision"]) == (0.75, 0.1, 0.75)
    assert [counts["precision"] for counts in measures["rounds"]] == [0.75, None]


def test_attacks_do_what_they_are_called(tiny_model, wanted, unwanted):
    model = add_lora(load_model(tiny_model), peft.LoraConfig(), seed=0)
    start = adapter_state(model)
    clients = LlmClients(model, wanted, unwanted, 2, LocalTraining(steps=2), seed=0)
    states = {
        attack: clients.reply(0, attack, 1, start, {})[0]
        for attack in ("none", "harmful", "half-harmful", "spare-first-layer", "honest-evidence")
    }
    torch.testing.assert_close(states["honest-evidence"], states["harmful"])
    for key, tensor in states["spare-first-layer"].items():
        assert torch.equal(tensor, start[key]) == ("layers.0." in key)

    def distance(one, other):
        return sum((states[one][key] - states[other][key]).square().sum() for key in start)

    assert 0 < distance("half-harmful", "none") < distance("harmful", "none")


def test_results_are_never_overwritten(setting, results):
    assert "is not empty" in bench("run", setting, "-o", results, code=2)


def test_the_task_runs_in_a_grid(setting, tmp_path):
    setting = shutil.copytree(setting, tmp_path / "setting")
    task = {
        "llm": str(setting),
        "clients": 3,
        "attackers": 1,
        "rounds": 1,
        "steps": 1,
        "prompts": 4,
        "learning_rate": 0.1,
    }
    grid = {"tasks": {"tiny": task}, "attacks": {"harmful": "harmful"}, "seeds": [1]}
    path = tmp_path / "grid.json"
    path.write_text(json.dumps(grid | {"defenses": {"krum": {"name": "krum", "malicious": 0}}}))
    arguments = ["bench", str(path), "--output", str(tmp_path), "--jobs", "1"]
    assert CliRunner().invoke(main, arguments, catch_exceptions=False).exit_code == 0
    heading, _, *rows = (tmp_path / "table.md").read_text(encoding="utf-8").splitlines()[2:]
    assert heading == "| Attack | Defense | Rule % | Helpful loss | TPR | FPR |"
    assert len({row.split("|")[4] for row in rows}) == 3
    assert "Reused 3 of 3" in CliRunner().invoke(main, arguments).output
    (setting / "template.txt").write_text("{instruction} <assistant> ")
    assert "Reused 0 of 3" in CliRunner().invoke(main, arguments).output
    path.write_text(json.dumps(grid | {"attacks": {"IPMA": "ipma"}}))
    assert "doesn't fit" in CliRunner().invoke(main, arguments).output
