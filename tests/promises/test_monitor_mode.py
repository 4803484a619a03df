"""Monitor mode gives the unguarded result."""

import random
from dataclasses import replace

import pytest
import torch

from fedsafe_plugins import ClientUpdate, Guard, Host
from fedsafe_plugins.hosting.replies import Original, Reply
from fedsafe_plugins.hosting.session import Session
from small_federation import ROUNDS, STACKS, Federation

ODD_MODELS = {
    "complex": {"w": torch.ones(2), "spectral": torch.ones(2, dtype=torch.complex64)},
    "no tensor": {"w": torch.ones(2), "_extra_state": {"version": 2}},
    "infinite": {"w": torch.ones(2), "min_val": torch.tensor(torch.inf)},
    "only integers": {"trees": torch.arange(4)},
    "sparse": {"w": torch.eye(2).to_sparse()},
    "empty": {},
}


def weighted_mean(replies, key):
    total = sum(reply.num_examples for reply in replies)
    return sum(reply.state[key] * reply.num_examples for reply in replies) / total


@pytest.mark.parametrize("stack", STACKS)
def test_every_round_is_the_plain_weighted_mean(stack):
    draw = random.Random(stack)
    for clients in (2, draw.randint(3, 16)):
        federation, sent = Federation(clients, clients), []

        def tamper(number, state, replies, sent=sent):
            first, factor = replies[0], 1e5 if number == ROUNDS else draw.choice((-3, 0, 5))
            state = {**first.state, "3.weight": factor * first.state["3.weight"]}
            sent.append([replace(first, state=state, num_examples=6000), *replies[1:]])
            return sent[-1]

        guard = federation.guard(STACKS[stack], mode="monitor", block=["c01"])
        for outcome, replies in zip(federation.run(guard, tamper), sent, strict=True):
            for key in (key for key, x in outcome.state.items() if x.is_floating_point()):
                expected = weighted_mean(replies, key)
                tolerance = 1e-5 * max(1, *(x.state[key].abs().max().item() for x in replies))
                torch.testing.assert_close(outcome.state[key], expected, rtol=0, atol=tolerance)
        guard.finish()


@pytest.mark.parametrize("defense", ["auto", "bulyan", "fedrace", "flshield", "foolsgold"])
@pytest.mark.parametrize("model", ODD_MODELS.values(), ids=ODD_MODELS)
def test_a_toolkit_keeps_its_own_result_for_any_model(model, defense, tmp_path):
    config = {"defenses": defense, "mode": "monitor", "output_dir": tmp_path}
    session, steps = Session(config, Host("Toy", own_rule=True, carries_evidence=False)), []
    assert session.start(model) is model
    for _ in range(6):
        session.broadcast(model)
        replies = [Reply(id_, model, 1) for id_ in "abc"]
        assert session.aggregate(replies, lambda x: steps.append(x) or model).state in (model, None)
    session.finish()
    assert [type(handover) for handover in steps] == [Original] * 6


def test_a_loop_gets_the_mean_of_a_model_that_holds_infinity():
    state = {"w": torch.zeros(1), "mask": torch.tensor([0, -torch.inf])}
    replies = [ClientUpdate(str(i), {**state, "w": state["w"] + i}, 1) for i in (1, 3)]
    outcome = Guard.from_config({"mode": "monitor"}).run_round(state, replies)
    torch.testing.assert_close(dict(outcome.state), {**state, "w": torch.tensor([2.0])})


def test_it_says_what_it_cannot_judge(caplog):
    guard = Guard.from_config({"defenses": "flshield", "mode": "monitor"})
    state = {"w": torch.zeros(1)}
    replies = [ClientUpdate(str(i), {"w": torch.tensor([float(i)])}, 1) for i in range(5)]
    assert guard.run_round(state, replies).state["w"].item() == pytest.approx(2)
    assert "monitor mode can't judge" in caplog.text
    assert "flshield" in caplog.text
