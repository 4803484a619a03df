"""AlignIns, the robust learning rate and Multi-Metrics, against references and worked cases."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import rule_references as ref
from fedsafe_plugins import ClientUpdate, Guard
from rule_rounds import draw, play, rule, weights


def values(outcome, name):
    return [verdict.scores[name].value for verdict in outcome.verdicts.values()]


@pytest.mark.parametrize("n", [7, 12, 33])
@pytest.mark.parametrize("options", [{}, {"top": 0.5, "cosine_radius": 2, "sign_radius": 0.7}])
def test_alignins_matches_its_reference(options, n):
    rows = draw(n, size=200, seed=n)
    change, outcome = play(rule("alignins", **options), rows, start=3.0)
    assert outcome.flagged
    assert_allclose(change, ref.alignins(rows, np.full(200, 3.0), **options), atol=2e-5)


def test_alignins_drops_the_reversed_change_and_clips_the_long_one():
    # Both measures are 1, 1, 1, 1 and a lower value, which is 2.5 standard deviations away.
    rows = np.outer([1, 2, 3, 10, -1], [1, 1, 1, 1])
    change, outcome = play("alignins", rows, start=1.0)
    assert values(outcome, "alignins") == pytest.approx([0, 0, 0, 0, 2.5], abs=1e-5)
    assert outcome.flagged == ["c004"]
    assert_allclose(change, (1 + 2 + 2 + 2) / 4, atol=1e-6)


def test_alignins_shares_the_top_places_among_ties():
    # The agreements are 1, 1, 3/4 and 1/2, whose median is 7/8 and whose variance is 11/256.
    rows = [[1, 1, 1, 1], [1, 1, 1, 1], [-1, 1, 1, 1], [1, 1, -1, -1]]
    outcome = play(rule("alignins", top=0.5), rows)[1]
    assert values(outcome, "alignins") == pytest.approx(np.array([2, 2, 2, 6]) / 11**0.5)


def test_alignins_keeps_one_client_if_nobody_passes():
    outcome = play(rule("alignins", cosine_radius=1e-3), draw(8), start=1.0)[1]
    assert sum(weights(outcome)) == 1


@pytest.mark.parametrize(("n", "share", "votes"), [(10, 0.4, 4), (11, 0.2, 3), (25, 0.28, 7)])
def test_rlr_matches_its_reference(n, share, votes):
    rows, counts = draw(n, size=200, seed=n), list(range(20, 20 + n))
    change = play(rule("rlr", threshold=share), rows, counts=counts)[0]
    assert_allclose(change, ref.robust_learning_rate(rows, counts, votes), atol=2e-5)


def test_rlr_reverses_the_coordinates_with_a_lead_under_two_of_five():
    # The signs sum to 5, 1, -3 and 2, and the means are 3, 2, -1 and 1.
    columns = [[1, 2, 3, 4, 5], [4, 4, 4, -1, -1], [-2, -2, -1, -1, 1], [0, 0, 0, 2, 3]]
    change, outcome = play("rlr", np.transpose(columns))
    assert_allclose(change, [3, -2, -1, 1], atol=1e-6)
    assert not outcome.flagged


def test_rlr_leaves_running_statistics_alone():
    def state(value):
        return dict.fromkeys(["bn.weight", "bn.running_mean"], torch.tensor([float(value)]))

    replies = [ClientUpdate(str(x), state(x), 1) for x in (4, 3, -1)]
    new = Guard.from_config("rlr").run_round(state(0), replies).state
    assert [x.item() for x in new.values()] == pytest.approx([-2, 2])


@pytest.mark.parametrize(("n", "keep", "kept"), [(4, 0.1, 1), (10, 0.3, 3), (33, 0.5, 16)])
@pytest.mark.parametrize("start", [0.0, 3.0, 100.0])
def test_multi_metrics_matches_its_reference(start, n, keep, kept):
    rows, counts = draw(n, seed=n), np.arange(20, 20 + n)
    expected = ref.multi_metrics_scores(start + rows)
    change, outcome = play(rule("multi-metrics", keep=keep), rows, None, counts.tolist(), start)
    assert_allclose(values(outcome, "multi-metrics"), expected, rtol=1e-3)
    best = expected.argsort()[:kept]
    assert_allclose(change, np.average(rows[best], 0, counts[best]), atol=2e-5)


def test_multi_metrics_on_one_axis_ranks_by_the_summed_distance():
    # No angles, and the other two sums are both 20, 17, 15, 18 and 30, with a variance of 34.5.
    change, outcome = play(rule("multi-metrics", keep=0.4), [1, 2, 4, 7, 11])
    assert_allclose(values(outcome, "multi-metrics"), np.array([20, 17, 15, 18, 30]) ** 2 / 34.5)
    assert weights(outcome) == [0, 1, 1, 0, 0]
    assert_allclose(change, 3)
