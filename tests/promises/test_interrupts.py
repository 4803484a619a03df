"""After an interrupt at any line, the same guard or a new one ends as an unbroken run does."""

import json
import os
import random

import pytest
import torch

from mishaps import interrupted_at
from small_federation import ROUNDS, STACKS, Federation, fewest_clients

TRIES = int(os.environ.get("FEDSAFE_TEST_TRIES", 2))


def train(federation, guard):
    state = guard.initial_state(federation.start)
    while guard.rounds < ROUNDS:
        state = guard.run_round(state, federation.replies(guard, state)).state
    return state


def read_log(folder):
    records = map(json.loads, (folder / "rounds.jsonl").read_text().splitlines())
    return [(x["round"], x["skipped"], x["verdicts"]) for x in records]


@pytest.mark.parametrize("going_on", ["same guard", "new guard", "same guard, no folder"])
@pytest.mark.parametrize("stack", STACKS)
def test_an_interrupted_run_ends_as_an_unbroken_one(stack, going_on, tmp_path):
    draw, saves = random.Random(stack + going_on), "no folder" not in going_on
    federation = Federation(draw.randint(least := fewest_clients(stack), least + 3))

    def new_guard(name):
        settings = {"output_dir": tmp_path / name, "resume": True} if saves else {}
        return federation.guard(STACKS[stack], **settings)

    unbroken = new_guard("unbroken")
    with interrupted_at(None) as lines:
        expected = train(federation, unbroken)
    # Each line of the source is as likely as any other, however often it runs.
    for name, line in enumerate(draw.sample(sorted(set(lines)), TRIES)):
        guard = new_guard(str(name))
        with interrupted_at(draw.choice([i + 1 for i, x in enumerate(lines) if x == line])):
            train(federation, guard)
        if going_on == "new guard":
            guard._saved.release()  # as the end of its process would
            guard = new_guard(str(name))
        torch.testing.assert_close(
            train(federation, guard), expected, rtol=0, atol=0, msg=str(line)
        )
        guard.finish()
        assert not saves or read_log(tmp_path / str(name)) == read_log(tmp_path / "unbroken"), line
