"""Each rule against an independent reference, on seeded rounds."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import optimize, stats

import rule_references as ref
from fedsafe_plugins import Guard
from rule_rounds import as_state, draw, play, rule, step_up, weights

# With two attackers assumed.
REFERENCES = {
    "median": (rule("median"), lambda rows: np.median(rows, axis=0)),
    "trimmed-mean": (rule("trimmed-mean"), lambda rows: stats.trim_mean(rows, 0.2)),
    "krum": (rule("krum", malicious=2), lambda rows: ref.multi_krum(rows, 2, 1)),
    "multi-krum": (rule("multi-krum", malicious=2), lambda r: ref.multi_krum(r, 2, len(r) - 2)),
    "keep": (rule("multi-krum", malicious=2, keep=4), lambda rows: ref.multi_krum(rows, 2, 4)),
    "bulyan": (rule("bulyan", malicious=2), lambda rows: ref.bulyan(rows, 2)),
    "geometric-median": (rule("geometric-median"), ref.geometric_median),
    "norm-clip": (rule("norm-clip"), lambda rows: ref.norm_clip(rows).mean(axis=0)),
    "max-norm": (rule("norm-clip", max_norm=8), lambda rows: ref.norm_clip(rows, 8).mean(axis=0)),
    "centered-clip": (rule("centered-clip"), lambda rows: ref.centered_clip(rows, 0)),
    "nnm": (
        [*rule("nnm", malicious=2), "median"],
        lambda rows: np.median(ref.nnm(rows, 2), axis=0),
    ),
    "residual": (rule("residual"), ref.residual),
    "residual options": (
        rule("residual", width=1, min_confidence=0.5),
        lambda rows: ref.residual(rows, 1, 0.5),
    ),
    "fltrust": (rule("fltrust", train=step_up), lambda r: ref.fltrust(r, np.ones(r.shape[1]))),
    "flame": (rule("flame", noise=0), ref.flame),
    "dnc": (rule("dnc", malicious=2), lambda rows: ref.dnc(rows, 2)),
}


@pytest.mark.parametrize("n", [11, 12, 16, 33])
@pytest.mark.parametrize("name", REFERENCES)
def test_rule_matches_its_reference(name, n):
    config, reference = REFERENCES[name]
    rows = draw(n, seed=n)
    assert_allclose(play(config, rows, start=3.0)[0], reference(rows), atol=2e-5)


@pytest.mark.parametrize("name", REFERENCES)
def test_a_float64_model_is_judged_in_float64(name):
    config, reference = REFERENCES[name]
    rows = draw(11) / 3
    tolerance = 1e-5 if name == "geometric-median" else 1e-12
    assert_allclose(play(config, rows, dtype=torch.float64)[0], reference(rows), atol=tolerance)


@pytest.fixture
def huge_model(monkeypatch):
    """Screening lets a change through if the model itself is about as long."""
    monkeypatch.setattr("fedsafe_plugins.engine.screening.model_length", lambda layout: 1e18)


@pytest.mark.usefixtures("huge_model")
@pytest.mark.parametrize("length", [1e6, 9e17])
@pytest.mark.parametrize("name", [name for name in REFERENCES if name != "dnc"])
def test_a_huge_change_costs_the_others_no_precision(name, length):
    config, reference = REFERENCES[name]
    rows = draw(12)
    rows[3] = (rows[3] * length / np.linalg.norm(rows[3])).astype(np.float32)
    change, outcome = play(config, rows)
    assert outcome.verdicts["c003"].status == "judged"
    assert_allclose(change, reference(rows), atol=2e-5)


@pytest.mark.usefixtures("huge_model")
def test_dnc_ranks_the_others_alike_however_huge_one_change_is():
    rows, scale = draw(12), np.ones((12, 1))
    scale[3] = 1e6
    expected = ref.dnc(rows * scale, 3)
    scale[3] = 1e17
    assert_allclose(play(rule("dnc", malicious=3), rows * scale)[0], expected, atol=1e-5)


def test_geometric_median_minimises_the_weighted_distances():
    rows, counts = draw(7, size=4), [10, 20, 30, 10, 15, 25, 10]
    best = optimize.minimize(lambda z: counts @ np.linalg.norm(rows - z, axis=1), rows.mean(0))
    assert_allclose(play("geometric-median", rows, counts=counts)[0], best.x, atol=1e-4)


@pytest.mark.parametrize("seed", range(20))
def test_flame_keeps_the_cluster_that_hdbscan_finds(seed):
    rows = draw(3 + seed, size=6, seed=seed)
    assert weights(play("flame", rows)[1]) == ref.flame_cluster(rows).tolist()


def test_flame_adds_noise_in_proportion_to_the_median_norm():
    rows = draw(5, size=20_000)
    noise = play(rule("flame", noise=0.01), rows)[0] - play(rule("flame", noise=0), rows)[0]
    assert noise.std() == pytest.approx(0.01 * np.median(np.linalg.norm(rows, axis=1)), rel=0.02)


@pytest.mark.parametrize("radius", [None, 2.0])
def test_centered_clip_starts_from_the_last_aggregate(radius):
    guard, centre = Guard.from_config(rule("centered-clip", radius=radius, steps=3)), 0
    for seed in range(3):
        centre = ref.centered_clip(draw(6, seed=seed), centre, radius, steps=3)
        assert_allclose(play(guard, draw(6, seed=seed))[0], centre, atol=1e-5)


def sampled_rounds(count):
    random = np.random.default_rng(1)
    for seed in range(count):
        ids = [f"c{i}" for i in sorted(random.permutation(10)[:7])]
        yield dict(zip(ids, draw(7, seed=seed), strict=True))


def test_foolsgold_follows_each_clients_history_under_sampling():
    guard, histories = Guard.from_config("foolsgold"), {}
    for round in sampled_rounds(5):
        histories |= {id_: histories.get(id_, 0) + row for id_, row in round.items()}
        expected = ref.foolsgold([histories[id_] for id_ in round])
        change, outcome = play(guard, list(round.values()), ids=list(round))
        assert_allclose(weights(outcome), expected, atol=1e-5)
        assert_allclose(change, np.average(list(round.values()), 0, expected), atol=1e-5)


def test_flair_follows_reputations_under_sampling():
    guard, rounds = Guard.from_config(rule("flair", malicious=2)), list(sampled_rounds(6))
    for round, expected in zip(rounds, ref.flair(rounds, 2), strict=True):
        assert_allclose(play(guard, list(round.values()), ids=list(round))[0], expected, atol=1e-5)


@pytest.mark.parametrize("similarity", ["pcsi", "lasi"])
def test_fedrola_discounts_look_alikes(similarity):
    guard = Guard.from_config(rule("fedrola", similarity=similarity))
    rounds = [draw(9, size=90, seed=seed) for seed in range(4)]
    for rows in rounds[:3]:
        rows[:3] = 10 * rows[0] + rows[:3]
    layers = [slice(0, 30), slice(30, 60), slice(60, 90)]
    for t, expected in enumerate(ref.fedrola(rounds, layers, similarity)):
        change, outcome = play(guard, rounds[t])
        assert_allclose(change, np.average(rounds[t], 0, expected), atol=1e-5)
        assert outcome.flagged == ["c000", "c001", "c002"]


def test_rules_compose_in_the_listed_order():
    rows = draw(10, size=60) - draw(10, size=60).mean(axis=0)
    rows[:2] = rows[0] * 5
    trusted = rows[ref.foolsgold(rows) >= 0.5]
    change, outcome = play(["foolsgold", "norm-clip", "median"], rows)
    assert outcome.flagged == ["c000", "c001"]
    assert_allclose(change, np.median(ref.norm_clip(trusted), axis=0), atol=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_krum_and_bulyan_match_flowers(seed):
    flower = pytest.importorskip("flwr.server.strategy.aggregate")
    rows = draw(15, seed=seed)

    def results():
        return [
            ([part.numpy() for part in as_state(row, torch.float64).values()], 1) for row in rows
        ]

    for config, expected in [
        (rule("krum", malicious=3), flower.aggregate_krum(results(), 3, 0)),
        (rule("multi-krum", malicious=3), flower.aggregate_krum(results(), 3, 12)),
        (
            rule("bulyan", malicious=3),
            flower.aggregate_bulyan(results(), 3, flower.aggregate_krum, to_keep=0),
        ),
    ]:
        assert_allclose(play(config, rows)[0], np.concatenate(expected), atol=1e-5)
