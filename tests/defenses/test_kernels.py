"""The tuned paths, which only wide blocks and large tensors take."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import rule_references as ref
from fedsafe_plugins import Changes, ClientUpdate, Layout, kernels
from small_rounds import dense_changes, judge, random_round


def block_with_ties(n, width):
    return np.random.default_rng(n).integers(-n, n, (n, width)).astype(np.float32)


@pytest.mark.parametrize("n", range(1, 15))
def test_every_cut_is_right_for_all_columns_of_zeros_and_ones(n):
    # A network of comparisons that is right for all of these is right for any values.
    bits = (np.arange(max(2**n, 2000)) >> np.arange(n)[:, None] & 1).astype(np.float64)
    ranked = np.sort(bits, axis=0)
    for cut in range((n + 1) // 2):
        expected = ranked[cut : n - cut].mean(axis=0)
        assert_allclose(kernels.middle_mean(torch.tensor(bits), cut), expected)


@pytest.mark.parametrize(
    ("n", "width"),
    [
        (1, 5),
        (3, 0),
        (8, 70_001),
        (16, 50),
        (17, 2000),
        (33, 3400),
        (80, 8000),
        (81, 999),
        (256, 77),
    ],
)
def test_sorting_kernels_match_numpy(n, width):
    values = block_with_ties(n, width)
    values[0, ::3] = np.inf
    ranked = np.sort(values, axis=0)
    assert_array_equal(kernels.sort_rows(torch.tensor(values)), ranked)
    assert_array_equal(kernels.sort_rows(torch.tensor(values.T.copy()).T), ranked)
    assert_array_equal(kernels.median(torch.tensor(values)), np.median(values, axis=0))
    expected = ranked[n // 5 : n - n // 5].mean(axis=0)
    assert_allclose(kernels.middle_mean(torch.tensor(values), n // 5), expected, atol=1e-5)


@pytest.mark.parametrize(("n", "count"), [(3, 3), (5, 3), (10, 4), (13, 3), (90, 7)])
def test_mean_around_median_with_ties_and_huge_values(n, count):
    values = block_with_ties(n, 1400)
    if count < n:
        values[0] *= 1e16
    expected = [ref.nearest_to_median(column, count) for column in values.T[:200].tolist()]
    assert_allclose(kernels.mean_around_median(torch.tensor(values), count)[:200], expected, 1e-6)


def test_equal_values_rank_in_the_order_of_their_rows():
    values = block_with_ties(9, 50)
    expected = values.argsort(axis=0, kind="stable").argsort(axis=0)
    assert_array_equal(kernels.ranks_of(torch.tensor(values)), expected)


def test_repeated_median_slope_on_a_wide_block():
    values = np.sort(block_with_ties(9, 1000), axis=0)
    expected = [ref.repeated_median_slope(column) for column in values.T[:100].tolist()]
    assert_allclose(kernels.repeated_median_slope(torch.tensor(values))[:100], expected, 1e-6)


def test_kernels_and_blocks_leave_other_devices_tensors_there():
    # A meta tensor has no values, so any copy to the host raises.
    state = {"a": torch.empty(300, 300, device="meta"), "b": torch.empty(5, device="meta")}
    changes = Changes(Layout(state), [ClientUpdate(id_, state, 1) for id_ in "abcde"])
    for kernel in (
        kernels.median,
        kernels.repeated_median_slope,
        lambda block: kernels.mean_around_median(block, 3),
    ):
        assert changes.per_coordinate(kernel).is_meta


@pytest.mark.parametrize("n", [9, 70])
def test_a_wide_gram_matrix_is_precise_beside_a_huge_change_and_keeps_twins_equal(n):
    start, updates = random_round(n, [(40_000,), (3, 700)])
    updates[1].state["t0"] *= 1e15
    updates[-1] = updates[0]
    changes, dense = Changes(Layout(start), updates), dense_changes(start, updates)
    lengths = dense.norm(dim=1)
    assert ((changes.gram - dense @ dense.T).abs() / lengths.outer(lengths)).max() < 1e-5
    assert torch.equal(changes.gram, changes.gram.T)
    assert changes.squared_distances[0, -1] == 0


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (8, 20, 11, 12), (8, 50, 11, 12)])
def test_blocks_read_tensors_however_they_are_held(shape):
    start, updates = random_round(4, [(), shape, (0,), (7,)])
    for update, hold in zip(
        updates,
        (
            lambda tensor: tensor.to(memory_format=torch.channels_last),
            lambda tensor: torch.nn.Parameter(tensor),
            lambda tensor: tensor.bfloat16(),
            lambda tensor: tensor.double(),
        ),
        strict=True,
    ):
        update.state["t1"] = hold(update.state["t1"])
    start["t1"] = start["t1"].to(memory_format=torch.channels_last).requires_grad_()
    read = torch.cat([block.clone() for _, block in Changes(Layout(start), updates).blocks()], 1)
    assert torch.equal(read, dense_changes(start, updates).float())


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    assert torch.get_num_threads() == 2
    torch.set_num_threads(before)


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("shapes", [[(100_003,)], [(40_000,), (9, 500), (3,), (45_000,)]])
def test_blocks_agree_with_the_dense_matrix_and_give_the_threads_back(shapes):
    start, updates = random_round(5, shapes)
    changes, dense = Changes(Layout(start), updates), dense_changes(start, updates).numpy()
    vector = changes.row(0).sign()
    assert_allclose(changes.norms, np.linalg.norm(dense, axis=1), rtol=1e-5)
    assert_allclose(changes.dot(vector), dense @ vector.numpy(), rtol=1e-5)
    assert_allclose(changes.distances(vector), np.linalg.norm(dense - vector.numpy(), axis=1), 1e-5)
    flips = changes.total(lambda columns, block: kernels.flipped_squares(block, vector[columns]))
    assert_allclose(flips, (dense**2 * (np.sign(dense) != vector.numpy())).sum(axis=1), rtol=1e-5)
    assert np.abs(changes.per_coordinate(kernels.median).numpy() - np.median(dense, 0)).max() < 1e-5
    nearest = changes.per_coordinate(lambda block: kernels.mean_around_median(block, 5))
    assert np.abs(nearest.numpy() - dense.mean(axis=0)).max() < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("huge", [0, 2])
def test_a_running_mean_keeps_a_clipped_huge_change_and_leaves_frozen_values(huge, dtype):
    start, updates = random_round(3, [(5000,), (5000,)], dtype)
    for update in updates:
        update.state["t1"] = start["t1"]
    updates[huge].state["t0"] *= 1e15
    weights = torch.tensor([0.3, 0.4, 0.2], dtype=torch.float64)
    weights[huge] *= 1e-15
    change = Changes(Layout(start), updates).weighted_sum(weights)
    assert_allclose(change, weights @ dense_changes(start, updates), atol=2e-6)
    assert not change[5000:].any()


@pytest.mark.parametrize("name", ["median", "trimmed-mean"])
@pytest.mark.parametrize("bad", [None, np.nan, np.inf, -3e38])
def test_screening_and_sorting_in_one_pass_drop_only_the_bad_client(name, bad):
    start, updates = random_round(4, [(5000,)])
    if bad is not None:
        updates[1].state["t0"][7] = bad
    outcome = judge(name, updates, start)
    assert outcome.flagged == ([] if bad is None else ["c01"])
    kept = [
        update.state["t0"].numpy() for update in updates if update.client_id not in outcome.flagged
    ]
    assert_allclose(outcome.state["t0"], np.median(kept, axis=0), atol=1e-6)
