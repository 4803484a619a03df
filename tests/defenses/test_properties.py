"""What must hold for every rule, on seeded rounds."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from torch.utils._python_dispatch import TorchDispatchMode

from fedsafe_plugins import Guard
from rule_rounds import draw, play, rule, step_up

ROBUST = [
    "median",
    "trimmed-mean",
    "krum",
    "multi-krum",
    "bulyan",
    "geometric-median",
    "norm-clip",
    "centered-clip",
    "nnm,median",
    "residual",
    "flame",
    "dnc",
]
# They compare changes with the global model, so its size and position matter to them.
MODEL_BOUND = ["alignins", "multi-metrics"]
RULES = [
    *ROBUST,
    *MODEL_BOUND,
    "rlr",
    "foolsgold",
    "flair",
    "fedrola",
    pytest.param(rule("fltrust", train=step_up), id="fltrust"),
]
seeded = settings(derandomize=True, deadline=None, max_examples=8, database=None)
rounds = st.builds(draw, n=st.integers(7, 20), size=st.integers(12, 60), seed=st.integers(0, 999))


@pytest.mark.parametrize("config", RULES)
@seeded
@given(rows=rounds)
def test_the_order_of_arrival_makes_no_difference(config, rows):
    ids = [f"c{i:03}" for i in range(len(rows))]
    change, outcome = play(config, rows, ids)
    reversed_change, reversed_outcome = play(config, rows[::-1], ids[::-1])
    assert_array_equal(change, reversed_change)
    assert outcome.verdicts == reversed_outcome.verdicts
    assert all(outcome.verdicts[id_].reasons for id_ in outcome.flagged)


@pytest.mark.parametrize("config", [*ROBUST, "foolsgold", "rlr", "flair", "fedrola"])
@seeded
@given(rows=rounds)
def test_neither_the_unit_nor_the_global_model_matters(config, rows):
    change = play(config, rows)[0]
    assert_allclose(play(config, rows * 1024)[0] / 1024, change, atol=1e-4)
    assert_allclose(play(config, rows, start=64.0)[0], change, atol=1e-5)


@pytest.mark.parametrize("config", [*ROBUST, *MODEL_BOUND])
@seeded
@given(rows=rounds, exponent=st.integers(2, 16))
def test_one_attacker_cannot_pull_the_result_far(config, rows, exponent):
    longest = np.linalg.norm(rows, axis=1).max()
    rows[0] = -(10.0**exponent) * rows[1:].mean(axis=0)
    assert np.linalg.norm(play(config, rows)[0]) <= longest


@pytest.mark.parametrize("config", RULES)
@seeded
@given(values=st.lists(st.sampled_from([0, 0, 1, -1, 1e-30, 1e17]), min_size=21, max_size=21))
def test_zeros_twins_and_extremes_give_a_finite_model(config, values):
    guard = Guard.from_config(config)
    for rows in (np.reshape(values, (7, 3)), np.zeros((7, 3)), np.ones((7, 3))):
        assert np.isfinite(play(guard, rows)[0]).all()


@pytest.mark.parametrize("config", [x for x in [*ROBUST, *MODEL_BOUND, "rlr"] if x != "flame"])
def test_agreeing_clients_get_what_they_agree_on(config):
    rows = draw(1).repeat(8, axis=0)
    assert_allclose(play(config, rows)[0], rows[0], atol=1e-6)


@pytest.mark.parametrize("config", RULES)
def test_a_round_is_skipped_with_a_reason_exactly_when_it_is_too_small(config):
    least = max(plugin.needs.clients for plugin in Guard.from_config(config).defenses.values())
    assert not play(config, np.abs(draw(least)))[1].skipped
    if least > 1:
        assert f"needs {least} usable" in play(config, draw(least - 1))[1].skip_reason


@pytest.mark.parametrize("config", RULES)
def test_a_resumed_run_equals_an_unbroken_one(config, tmp_path):
    unbroken, resumed = Guard.from_config(config), Guard.from_config(config)
    for seed in range(4):
        if seed == 2:
            unbroken.save(tmp_path / "state")
            resumed.load(tmp_path / "state")
        change = play(unbroken, draw(8, seed=seed))[0]
        if seed >= 2:
            assert_array_equal(play(resumed, draw(8, seed=seed))[0], change)


class HostCopies(TorchDispatchMode):
    """Notes the most values that one operation brought from the GPU to the host."""

    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        on_host = isinstance(result, torch.Tensor) and result.is_cpu
        if on_host and any(getattr(arg, "is_cuda", False) for arg in args):
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("config", [c for c in RULES if c != "flame"] + [rule("flame", noise=0)])
def test_cuda_gives_the_same_with_no_copy_to_the_host(config, monkeypatch):
    rows, run_round = draw(9, size=30_001), Guard.run_round
    expected, on_cpu = play(config, rows)
    copies = HostCopies()

    def watched(*arguments):
        with copies:
            outcome = run_round(*arguments)
            assert all(tensor.is_cuda for tensor in outcome.state.values())
        return outcome

    monkeypatch.setattr(Guard, "run_round", watched)
    change, outcome = play(config, rows, device="cuda")
    assert_allclose(change, expected, atol=1e-4)
    assert outcome.flagged == on_cpu.flagged
    assert copies.largest <= 9 * 9
