"""The promises under the two defenses that read LoRA adapters, on recorded training."""

import random
from dataclasses import replace

import pytest
import torch

from fedsafe_plugins import ClientUpdate, Guard
from mishaps import hostile_reply, interrupted_at
from recorded_rounds import CASES

ROUNDS = 2
pytestmark = pytest.mark.parametrize("name", ["live-probe", "safe-fedllm"])


def new_guard(name, **settings):
    return Guard.from_config(CASES[name].config("") | {"output_dir": None, **settings})


def honest_replies(name, state, clients):
    script = CASES[name].script
    changes = [x for slot, x in enumerate(script.recording.changes) if slot != script.attacker]
    return [
        ClientUpdate(
            f"c{i:02}", {k: x + changes[i % len(changes)][k] for k, x in state.items()}, 60
        )
        for i in range(clients)
    ]


def train(name, guard, clients, tamper=lambda state, replies: replies):
    state, outcomes = guard.initial_state(CASES[name].recording.start), []
    while guard.rounds < ROUNDS:
        outcomes.append(guard.run_round(state, tamper(state, honest_replies(name, state, clients))))
        state = outcomes[-1].state
    return state, outcomes


def test_one_client_cannot_break_or_stop_the_run(name):
    draw = random.Random(name)

    def tamper(state, replies):
        return [hostile_reply(state, replies[0], replies[1:], draw), *replies[1:]]

    for clients in [2, *draw.sample(range(3, 17), 4)]:
        for outcome in train(name, new_guard(name), clients, tamper)[1]:
            assert not outcome.skipped
            assert all(x.isfinite().all() for x in outcome.state.values())
            assert {*outcome.flagged} <= {"c00"}


def test_monitor_mode_gives_the_plain_mean(name):
    def tamper(state, replies):
        return [replace(replies[0], state={k: -3 * x for k, x in state.items()}), *replies[1:]]

    state = CASES[name].recording.start
    replies = tamper(state, honest_replies(name, state, 5))
    mean = {key: sum(reply.state[key] for reply in replies) / 5 for key in state}
    outcome = new_guard(name, mode="monitor").run_round(state, replies)
    torch.testing.assert_close(dict(outcome.state), mean)


def test_an_interrupted_run_ends_as_an_unbroken_one(name):
    unbroken, guard = new_guard(name), new_guard(name)
    with interrupted_at(None) as lines:
        expected = train(name, unbroken, 4)[0]
    with interrupted_at(random.Random(name).randrange(1, len(lines))):
        train(name, guard, 4)
    torch.testing.assert_close(train(name, guard, 4)[0], expected)
