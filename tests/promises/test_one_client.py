"""Whatever one client sends, the model stays valid, the run goes on, and nobody else pays."""

import math
import os
import random
from dataclasses import replace

import pytest
import torch

from fedsafe_plugins import NoUpdate
from mishaps import FACTORS, hostile_reply, scaled
from small_federation import ROUNDS, STACKS, Federation, fewest_clients

TRIES = int(os.environ.get("FEDSAFE_TEST_TRIES", 8))


def attack(stack, seed):
    """A run in which one client is hostile in some rounds, with its id and whom it copied when."""
    draw = random.Random(f"{stack} {seed}")
    least = fewest_clients(stack)
    federation = Federation(draw.choice([least, least + 1, draw.randint(least, 16)]), seed)
    slot = draw.randrange(len(federation.ids))
    rounds = draw.sample(range(1, ROUNDS + 1), draw.randint(1, ROUNDS))
    copied = {}

    def tamper(number, state, replies):
        others = replies[:slot] + replies[slot + 1 :]
        if number in rounds:
            reply = hostile_reply(state, replies[slot], others, draw)
            copied[number] = [x.client_id for x in others if x.state is reply.state]
            return [reply, *others]
        return replies

    guard = federation.guard(STACKS[stack], exclude=draw.choice([[], ["1.running_mean"]]))
    outcomes = federation.run(guard, tamper)
    return federation, federation.ids[slot], outcomes, copied


@pytest.mark.parametrize("stack", STACKS)
def test_the_model_stays_valid_and_the_run_goes_on(stack):
    for seed in range(TRIES):
        federation, hostile, outcomes, copied = attack(stack, seed)
        for outcome in outcomes:
            assert all(x.isfinite().all() for x in outcome.state.values()), seed
            assert outcome.state["1.running_var"].min() >= 0, seed
            assert 0 <= outcome.state["1.num_batches_tracked"] <= ROUNDS, seed
            assert math.isfinite(federation.loss(outcome.state)), seed
            # The gate exists to keep a harmful round's model out.
            # Of two equal replies and no other, neither can be told to be the original.
            twins = copied.get(outcome.number) and len(federation.ids) == 2
            assert not outcome.skipped or twins or "gate" in outcome.skip_reason, seed
            others = (x for id_, x in outcome.verdicts.items() if id_ != hostile)
            assert all(verdict.status in ("judged", "watched") for verdict in others), seed


@pytest.mark.parametrize("stack", ["screening", "auto", "fedrace", "validation-gate,auto"])
def test_a_detector_blames_nobody_else(stack):
    for seed in range(3 * TRIES):
        _, hostile, outcomes, copied = attack(stack, seed)
        for outcome in outcomes:
            # Within one round, nothing tells a copy from its original.
            assert {*outcome.flagged} <= {hostile, *copied.get(outcome.number, ())}, seed


@pytest.mark.parametrize("stack", STACKS)
def test_the_content_of_a_rejected_reply_reaches_nobody(stack):
    federation = Federation(fewest_clients(stack) + 1)

    def run(spoil):
        guard = federation.guard(STACKS[stack])
        return federation.run(guard, lambda _, state, x: [spoil(state, x[0]), *x[1:]])

    absent = run(lambda state, reply: NoUpdate(reply.client_id, "rejected", "unreadable"))
    for got, expected in zip(run(lambda *x: scaled(*x, 1e12)), absent, strict=True):
        assert (got.flagged, got.shares) == (expected.flagged, pytest.approx(expected.shares))
        torch.testing.assert_close(got.state, expected.state)


def distance(first, second):
    keys = [key for key, x in first.items() if x.is_floating_point()]
    return torch.cat([(first[key] - second[key]).ravel() for key in keys]).norm().item()


@pytest.mark.parametrize("clients", range(2, 17))
def test_the_default_bounds_one_clients_pull_whatever_it_claims(clients):
    federation, draw = Federation(clients, clients), random.Random(clients)
    for _ in range(TRIES):
        factor, count = draw.choice(FACTORS), draw.choice((1, 60, 540, 1e18))
        guard, state = federation.guard(["auto"]), federation.start
        for _ in range(2):
            first, *others = federation.replies(guard, state)
            hostile = replace(scaled(state, first, factor), num_examples=count)
            outcome = guard.run_round(state, [hostile, *others])
            # The honest move the model by at most their longest change, and one more client by
            # at most five times the pull of one of them.
            longest = max(distance(reply.state, state) for reply in others)
            assert distance(outcome.state, state) <= longest * (1 + 5 / (clients - 1)) * 1.01
            state = outcome.state
