"""The recorded rounds give the verdicts and the models that they gave in release 0.1.0.

Each toolkit's own tests compare its adapter with the bare engine on the same rounds.
"""

import json

import pytest
import torch

from recorded_rounds import CASES, Lora, read_verdicts
from released import FOLDER, written_by_release

RECORDED = FOLDER / "0.1.0/recorded/results.json"

# The first round in which the release was at fault. Bulyan skipped a round for a rejected client,
# and FoolsGold flagged everybody but the attacker.
CHANGED_IN_ROUND = {"bulyan": 4, "foolsgold": 1}
# These have another rule than in the release, with scores on another scale.
REBUILT = ("auto", "fedrace")


def play(name, folder):
    case = CASES[name]
    state = case.replay(folder, [str(slot) for slot in range(len(case.counts))])
    verdicts = {" ".join(map(str, key)): value for key, value in read_verdicts(folder).items()}
    if isinstance(case.script, Lora):  # Its training differs from one release of PEFT to the next.
        return {"verdicts": {k: x for k, x in verdicts.items() if isinstance(x, str | bool)}}
    return {"verdicts": verdicts, "model": torch.cat([x.ravel() for x in state.values()]).tolist()}


def write(folder, scratch):
    def rounded(text):
        return round(float(text), 6)

    results = {name: play(name, scratch / name) for name in CASES}
    text = json.dumps(json.loads(json.dumps(results), parse_float=rounded), separators=(",", ":"))
    (folder / RECORDED.name).write_text(text + "\n")


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("recorded")
    folder = written_by_release("recorded", scratch, lambda folder: write(folder, scratch))
    return json.loads((folder / RECORDED.name).read_text())


@pytest.mark.parametrize("name", json.loads(RECORDED.read_text()) if RECORDED.exists() else CASES)
def test_a_case_gives_the_released_result(name, released, tmp_path):
    got, expected = play(name, tmp_path), released[name]
    if first := CHANGED_IN_ROUND.get(name):
        got, expected = (
            {"verdicts": {k: x for k, x in each["verdicts"].items() if int(k.split()[0]) < first}}
            for each in (got, expected)
        )
    if name in REBUILT:
        got, expected = (
            {
                "flagged": [
                    k for k, x in each["verdicts"].items() if k.endswith(" weight") and x < 0.5
                ]
            }
            for each in (got, expected)
        )
    for part in got:
        assert got[part] == pytest.approx(expected[part], abs=2e-5)
