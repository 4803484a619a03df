"""Nothing that a client sends may crash the server, or make it allocate what a header claims."""

import json
import struct
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsafe_plugins import ClientUpdate, FedSafeError, Guard, unpack

quick = settings(max_examples=100, derandomize=True, deadline=None, database=None)
plain = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=5,
)
STATE = torch.nn.Linear(4, 3).state_dict()
dtypes = st.sampled_from([torch.float32, torch.float64, torch.float16, torch.int64, torch.bool])


def tensors(shape):
    return st.builds(
        lambda size, value, dtype: torch.full(size, value, dtype=torch.float64).to(dtype),
        st.just(shape) | st.lists(st.integers(0, 4), max_size=3),
        st.floats(),
        dtypes,
    )


@quick
@given(
    dtype=st.sampled_from(["U8", "F32", "BF16", "BOOL", "F8_E4M3", "C64", "X"]),
    shape=st.lists(st.sampled_from([0, 1, 4, -1, 2**31, 2**62]), max_size=3),
    end=st.sampled_from([0, 4, 16, 2**40]),
    claimed=st.sampled_from([0, 0, 0, 1, 2**40]),
    tree=plain | st.just({"a": {"$tensor": "0"}, "b": {"$tensor": "0"}}),
)
def test_a_crafted_header_decodes_within_its_size_or_is_refused(dtype, shape, end, claimed, tree):
    text = json.dumps(tree).encode()
    entries = {
        "json": {"dtype": "U8", "shape": [len(text)], "data_offsets": [0, len(text)]},
        "0": {"dtype": dtype, "shape": shape, "data_offsets": [len(text), len(text) + end]},
    }
    header = json.dumps(entries).encode()
    data = struct.pack("<Q", len(header) + claimed) + header + text + bytes(min(end, 16))
    with suppress(FedSafeError):
        decoded = [x for x in unpack(data).values() if isinstance(x, torch.Tensor)]
        assert sum(x.numel() for x in decoded) <= len(data)


@pytest.mark.parametrize("config", ["auto", [{"name": "fedrace", "rule": "paper"}], "median"])
@quick
@given(
    id_=st.text(st.characters(), max_size=8).map("x{}".format),
    state=st.fixed_dictionaries({key: tensors(x.shape) for key, x in STATE.items()}) | plain,
    count=st.just(5) | plain,
    evidence=plain
    | st.fixed_dictionaries(
        {}, optional={"fedrace.representations": tensors((3, 4)), "fedrace.counts": tensors((3,))}
    ),
)
def test_any_reply_leaves_a_finite_model_and_a_verdict(config, id_, state, count, evidence):
    torch.manual_seed(0)
    honest = [
        ClientUpdate(
            str(i),
            {key: x + 0.01 * torch.randn_like(x) for key, x in STATE.items()},
            5,
            {"fedrace.representations": torch.randn(3, 4), "fedrace.counts": torch.ones(3)},
        )
        for i in range(5)
    ]
    replies = [*honest, ClientUpdate(id_, state, count, evidence)]
    outcome = Guard.from_config(config).run_round(STATE, replies)
    assert len(outcome.verdicts) == 6
    assert all(tensor.isfinite().all() for tensor in outcome.state.values())
