"""Whatever one client sends, nobody else is blamed for it. Client 0 is that client."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits
from torch import nn

import rule_references as ref
from fedsafe_plugins import ClientUpdate, Guard
from fedsafe_plugins.defenses.fedrace import class_representations, paper_rule
from fedsafe_plugins.models.classifier.representations import COUNTS, REPRESENTATIONS
from rule_rounds import play, rule, weights

PAPER = [{"name": "fedrace", "rule": "paper"}]


def federate(config, n, rounds, tamper, seed=0, evidence=False, which="flagged"):
    """Train on unevenly split digits. `tamper(round, state, replies)` gives client 0's reply."""
    inputs, labels = (torch.tensor(part[:900]) for part in load_digits(return_X_y=True))
    inputs = inputs.float() / 16
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 10))
    owners = torch.empty(10, n).exponential_()[labels].multinomial(1).flatten()
    shards = [(inputs[owners == i], labels[owners == i]) for i in range(n)]

    def weights_now():
        return {key: tensor.clone() for key, tensor in model.state_dict().items()}

    def train(i, state):
        model.load_state_dict(state)
        x, y = shards[i]
        shown = class_representations(model, [(x, y)]) if evidence else {}
        for batch in torch.randint(len(y), (5, 32)):
            model.zero_grad()
            nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
            for parameter in model.parameters():
                parameter.data.sub_(parameter.grad, alpha=0.2)
        return ClientUpdate(str(i), weights_now(), len(y), shown)

    guard, state, flagged = Guard.from_config(config), weights_now(), []
    for round in range(1, rounds + 1):
        replies = [train(i, state) for i in range(n)]
        replies[0] = tamper(round, state, replies) or replies[0]
        outcome = guard.run_round(state, replies)
        state = outcome.state
        flagged.append(set(getattr(outcome, which)))
    return flagged


def scaled(factor, state, reply):
    return replace(reply, state={k: x + factor * (reply.state[k] - x) for k, x in state.items()})


@pytest.mark.parametrize("factor", [0, 1e-3, 0.1])
@pytest.mark.parametrize("n", [2, 3, 4])
def test_an_idle_client_gets_nobody_flagged_and_can_come_back(n, factor):
    def idle(round, state, replies):
        return scaled(factor, state, replies[0]) if round <= 8 else None

    flagged = federate("auto", n, 18, idle)
    assert set().union(*flagged) <= {"0"}
    assert not flagged[-1]


@pytest.mark.parametrize(("start", "factor"), [(1, 1e3), (4, 30)])
def test_a_huge_update_does_not_make_the_other_of_two_look_idle(start, factor):
    def boost(round, state, replies):
        return scaled(factor, state, replies[0]) if round >= start else None

    assert set().union(*federate("auto", 2, 6, boost)) <= {"0"}
    assert federate("auto", 2, start, boost, which="watched")[-1] == {"0"}


@pytest.mark.parametrize("noise", [0, 1e-4])
@pytest.mark.parametrize("n", [4, 8, 16])
def test_the_original_is_cleared_as_soon_as_the_copying_stops(n, noise):
    def copy(round, state, replies):
        stolen = {k: x + noise * torch.randn_like(x) for k, x in replies[1].state.items()}
        return replace(replies[0], state=stolen) if 4 <= round <= 7 else None

    flagged = federate("auto", n, 9, copy)
    assert set().union(*flagged) <= {"0", "1"}
    assert "1" not in flagged[7] | flagged[8]


def test_a_client_copied_from_its_first_round_is_only_watched():
    def copy(round, state, replies):
        return replace(replies[0], state=replies[1].state) if round <= 3 else None

    assert not any(federate("auto", 12, 4, copy))
    watched = federate("auto", 12, 4, copy, which="watched")
    assert [{"0", "1"} <= each for each in watched] == [True] * 3 + [False]


@pytest.mark.parametrize("accomplices", [2, 3])
def test_accomplices_who_send_their_mean_reversed_are_all_flagged(accomplices):
    def collude(round, state, replies):
        if round >= 4:
            group = replies[:accomplices]
            mean = {key: sum(each.state[key] for each in group) / len(group) for key in state}
            replies[:accomplices] = [scaled(-1, state, replace(each, state=mean)) for each in group]

    assert federate("auto", 10, 6, collude)[3:] == [set("012"[:accomplices])] * 3


@pytest.mark.parametrize("config", ["auto", "fedrace", PAPER], ids=["auto", "fedrace", "paper"])
@pytest.mark.parametrize("value", [-30.0, 1e7])
def test_the_only_evidence_sent_accuses_nobody(config, value):
    def lie(round, state, replies):
        shown = {REPRESENTATIONS: value * torch.rand(10, 96), COUNTS: torch.ones(10)}
        return replace(replies[0], evidence=shown)

    assert not any(federate(config, 8, 4, lie))


@pytest.mark.parametrize("n", [2, 3, 8])
def test_false_evidence_among_true_accuses_nobody(n):
    def lie(round, state, replies):
        shown = {REPRESENTATIONS: 1e7 * torch.randn(10, 96), COUNTS: torch.ones(10)}
        return replace(replies[0], evidence=shown)

    assert not any(federate("fedrace", n, 4, lie, evidence=True))


@pytest.mark.parametrize("n", [3, 4, 7, 16])
def test_one_client_cannot_choose_a_view_of_the_paper_rule(n):
    generator = torch.Generator().manual_seed(n)
    heads = torch.randn(n, 5, 6, generator=generator), torch.zeros(n, 5)
    shown = torch.randn(n, 5, 6, generator=generator)
    has_class = (torch.rand(n, 5, generator=generator) < 0.3) | (torch.arange(n) < 3)[:, None]
    subsets = paper_rule.draw_subsets(n, generator)

    def residuals(value):
        shown[0] = value
        return paper_rule.residuals_by_subset(heads, (shown, has_class), subsets)

    assert torch.equal(residuals(10.0), residuals(1e7))


def alike(n, seed):
    """Changes with much in common, as honest ones have early in training."""
    random = np.random.default_rng(seed)
    return random.normal(size=300) + random.uniform(0.3, 0.5, (n, 1)) * random.normal(size=(n, 300))


@pytest.mark.parametrize("size", [0, 1e-3, 100])
@pytest.mark.parametrize("n", [3, 5, 9, 16])
def test_foolsgold_does_not_measure_everybody_against_an_outsider(n, size):
    rows = alike(n, seed=n)
    rows[0] = size * np.random.default_rng(0).normal(size=300)
    without = weights(play("foolsgold", rows[1:])[1])
    assert_allclose(weights(play("foolsgold", rows)[1])[1:], without, atol=1e-4)


def test_foolsgold_still_finds_a_majority_of_sybils():
    rows = alike(9, seed=0)
    rows[:2] = np.random.default_rng(1).normal(size=(2, 300))
    assert_allclose(weights(play("foolsgold", rows)[1]), ref.foolsgold(rows), atol=1e-5)


def test_fedrola_does_not_measure_a_majority_against_one_clean_record():
    # Each of the three layers accuses another pair of the seven clients.
    rows = np.tile(np.eye(7), 3)
    for layer in range(3):
        rows[1 + 2 * layer, 7 * layer : 7 * layer + 7] = np.eye(7)[2 + 2 * layer]
    guard = Guard.from_config(rule("fedrola", threshold=0.5))
    play(guard, np.tile(np.eye(7), 3))
    outcome = play(guard, rows)[1]
    assert [v.scores["fedrola"].value for v in outcome.verdicts.values()] == [0] + [1] * 6
    assert not outcome.flagged
