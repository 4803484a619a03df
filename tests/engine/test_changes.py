from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsafe_hooks import _blocks
from fedsafe_plugins import Changes, Layout
from small_rounds import dense_changes, random_round

SHAPES = st.lists(st.sampled_from([(), (0,), (3,), (4, 5), (40_001,), (300, 301)]), max_size=4)


def assert_is_a_view_of(changes, dense):
    def close(actual, expected):
        scale = expected.abs().max().item() + 1e-9
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=1e-4 * scale)

    weights = torch.linspace(-1, 2, len(dense), dtype=torch.float64)
    close(torch.cat([block.clone() for _, block in changes.blocks()], dim=1), dense)
    close(changes.norms, dense.norm(dim=1))
    close(changes.gram, dense @ dense.T)
    close(changes.squared_distances, (dense[:, None] - dense).square().sum(dim=2))
    close(changes.cosines, torch.cosine_similarity(dense[:, None], dense, dim=2))
    close(changes.weighted_sum(weights), weights @ dense)
    close(changes.dot(dense[0]), dense @ dense[0])
    close(changes.row(len(dense) - 1), dense[-1])
    close(changes.tensor("t0").flatten(1), dense[:, :6])


@settings(derandomize=True, deadline=None, max_examples=15, database=None)
@given(st.integers(2, 6), SHAPES, st.sampled_from([torch.bfloat16, torch.float32, torch.float64]))
def test_every_view_equals_the_dense_matrix(n, shapes, dtype):
    global_state, updates = random_round(n, [(2, 3), *shapes], dtype)
    changes, dense = Changes(Layout(global_state), updates), dense_changes(global_state, updates)
    matrix = torch.rand(n, n, dtype=torch.float64, generator=torch.Generator().manual_seed(n))
    scaled = matrix[0, :, None] * dense
    assert_is_a_view_of(changes, dense)
    assert_is_a_view_of(changes.select([1, 0]), dense[[1, 0]])
    assert_is_a_view_of(changes.scaled(matrix[0]), scaled)
    assert_is_a_view_of(changes.scaled(matrix[0]).select([0]), scaled[[0]])
    assert_is_a_view_of(changes.scaled(matrix[0]).mixed(matrix).select([1]), (matrix @ scaled)[[1]])


def test_distances_do_not_cancel_under_a_large_model():
    global_state, updates = random_round(3)
    for state in (global_state, *(update.state for update in updates)):
        state["t0"] += 1e4
    dense = dense_changes(global_state, updates)
    distance = Changes(Layout(global_state), updates).squared_distances[0, 1].item()
    assert distance == pytest.approx((dense[0] - dense[1]).square().sum().item(), rel=1e-5)


@pytest.mark.parametrize(
    "operators",
    [
        {},
        {"_linear_pointwise": lambda left, right: left @ right.T},
        {"_linear_pointwise": lambda left, right, *_: (left @ right.T).relu()},
    ],
    ids=["dropped", "other arguments", "other results"],
)
def test_the_gram_matrix_does_not_depend_on_torchs_private_operator(operators, monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace(**operators))
    monkeypatch.setattr(_blocks, "_onednn_works", _blocks._onednn_works.__wrapped__)
    global_state, updates = random_round(12, [(4000,)])
    dense = dense_changes(global_state, updates)
    gram = Changes(Layout(global_state), updates).gram
    torch.testing.assert_close(gram, dense @ dense.T, rtol=1e-4, atol=1e-3)
