"""FLShield, with real classifiers answering on the clients' side."""

import copy

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import rule_references as ref
from fedsafe_plugins import (
    ClientUpdate,
    ConfigError,
    Guard,
    Host,
    Training,
    answer_question,
    pack,
    unpack,
)
from fedsafe_plugins.defenses.baselines.flshield.validation import COUNTS, GAINS, measure, pool
from rule_rounds import rule
from small_rounds import dense_changes


def examples(seed, count=45):
    labels = torch.arange(count) % 3
    noise = torch.randn(count, 3, generator=torch.Generator().manual_seed(seed))
    return 2 * torch.eye(3)[labels] + noise, labels


def classifier():
    model = nn.Linear(3, 3)
    model.load_state_dict({"weight": torch.zeros(3, 3), "bias": torch.zeros(3)})
    return model


def trained(seed, flips):
    model, (inputs, labels) = classifier(), examples(seed)
    nn.functional.cross_entropy(model(inputs), labels.clamp(min=1) if flips else labels).backward()
    return {key: -parameter.grad for key, parameter in model.named_parameters()}


def federation(n, attackers):
    return [ClientUpdate(f"{i:02}", trained(i, i < attackers), 10 + i) for i in range(n)]


def judge(updates, tamper=lambda id_, answer: answer, **options):
    def ask(questions):
        return {
            id_: tamper(
                id_,
                answer_question(
                    unpack(pack(question)), Training(classifier(), [examples(100 + int(id_))])
                ),
            )
            for id_, question in questions.items()
        }

    guard = Guard.from_config(rule("flshield", **options))
    guard.attach(Host(ask_clients=ask))
    return guard.run_round(classifier().state_dict(), updates)


def class_losses(vector, inputs, labels):
    logits = inputs.numpy() @ vector[:9].reshape(3, 3).T + vector[9:]
    losses = np.log(np.exp(logits).sum(axis=1)) - logits[range(len(labels)), labels]
    return np.array([losses[labels == label].mean() for label in range(3)])


def test_the_bijective_form_matches_the_reference():
    updates = federation(7, attackers=2)
    rows = dense_changes(classifier().state_dict(), updates).numpy()
    # All validators hold the same examples, so that the groups among them don't matter.
    answers = []
    outcome = judge(updates, lambda _, answer: answers.append(answer) or answers[0])
    worst = [
        min(np.log(3) - class_losses(ref.flshield_representative(rows, i), *examples(100)))
        for i in range(7)
    ]
    assert_allclose([v.scores["flshield"].value for v in outcome.verdicts.values()], worst, 1e-4)
    kept, norms = np.argsort(worst)[3:], np.linalg.norm(rows, axis=1)
    expected = np.average(rows[kept], 0, np.minimum(1, np.median(norms) / norms[kept]))
    assert_allclose(torch.cat([t.flatten() for t in outcome.state.values()]), expected, atol=1e-6)
    assert {"00", "01"} < set(outcome.flagged)


def test_the_cluster_form_excludes_exactly_the_label_flippers():
    assert judge(federation(12, attackers=3)).flagged == ["00", "01", "02"]


@pytest.mark.parametrize(
    "lie",
    [
        lambda answer: {**answer, GAINS: -1e30 * answer[GAINS]},
        lambda answer: {GAINS: torch.ones(2, 5), COUNTS: torch.ones(5)},
        lambda answer: {GAINS: torch.ones(()), COUNTS: torch.ones(())},
        lambda answer: {},
    ],
)
def test_a_minority_of_lying_validators_changes_nothing(lie):
    outcome = judge(federation(12, 3), lambda id_, answer: lie(answer) if id_ < "03" else answer)
    assert outcome.flagged == ["00", "01", "02"]


def test_a_huge_change_loses_and_voids_no_report():
    updates = federation(12, attackers=1)
    updates[0] = ClientUpdate("00", {k: v * 1e17 for k, v in updates[0].state.items()}, 10)
    assert "00" in judge(updates).flagged


def test_the_smallest_round_and_a_round_of_twins_are_applied():
    assert len(judge(federation(3, attackers=1)).shares) == 2
    assert judge([ClientUpdate(f"{i:02}", trained(0, False), 1) for i in range(10)]).flagged == []


def test_no_answers_skip_the_round_and_blame_nobody():
    outcome = judge(federation(5, 1), lambda id_, answer: {})
    assert outcome.skip_reason == "flshield: no client validated the candidates"
    assert not outcome.flagged


def test_a_toolkit_with_no_second_exchange_is_refused():
    with pytest.raises(ConfigError, match="second exchange"):
        Guard.from_config("flshield").run_round(classifier().state_dict(), federation(5, 1))


def test_a_missing_class_takes_the_median_and_one_that_nobody_has_is_dropped():
    answers = [
        {GAINS: torch.tensor([gains]), COUNTS: torch.tensor(counts)}
        for gains, counts in [
            ([1.0, 0, 0], [5, 0, 0]),
            ([1.0, 2, 0], [5, 5, 0]),
            ([1.0, 4, 0], [5, 5, 0]),
            ([-90.0, 6, 0], [5, 5, 0]),
        ]
    ]
    assert pool(answers, 1, seed=0).tolist() == [[1, pytest.approx((4 + 2 + 4) / 3)]]


def test_validation_caps_each_class_and_leaves_the_client_as_it_was():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    by_position = {str(i): tensor * 2 for i, tensor in enumerate(before.values())}
    batches = [dict(zip(("image", "label"), examples(seed, 6), strict=True)) for seed in range(4)]
    answer = measure(model, batches, [before, by_position], per_class=3)
    assert answer[COUNTS].tolist() == [3, 3, 3]
    assert answer[GAINS].all()
    assert model.training
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_state_that_does_not_fit_the_client_is_refused():
    with pytest.raises(ConfigError, match="can't be matched"):
        measure(classifier(), [examples(0)], [{"other": torch.ones(2)}], per_class=3)
