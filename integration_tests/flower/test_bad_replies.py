"""Whatever one client sends, it costs nobody else anything."""

import io
import math
import tracemalloc

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.common import ndarray_to_bytes
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from fedsafe_flower import defend
from fedsafe_plugins import MAX_EVIDENCE_BYTES, pack, read_arrays, write_array
from flower_apis import APIS, Node, Watch, nodes, same

message_api = APIS["message"]
OWN_RULE = pytest.mark.skipif(not hasattr(message_api.module, "QFedAvg"), reason="added in 1.22")


def decode(data):
    return read_arrays({"w": data}, {"w": None})["w"]


def header(shape, descr="<f4"):
    stream = io.BytesIO()
    fields = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, fields)
    return stream.getvalue()


def edited(edit):
    """A Message API client whose training reply is changed by `edit(content)`."""
    honest = message_api.client(Node())

    def handle(msg, context):
        reply = honest(msg, context)
        if msg.metadata.message_type == "train":
            edit(reply.content)
        return reply

    return handle


class OwnRule(message_api.module.FedAvg):
    def aggregate_train(self, server_round, replies):
        self.seen = list(replies)
        return super().aggregate_train(server_round, self.seen)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\x93NUMPY",
        header((10**12,)) + bytes(48),
        header((-3, -4)) + bytes(48),
        header((3, 4)) + bytes(47),
        header((3, 4)) + bytes(49),
        header((6,), "|O") + bytes(48),
        header((3, 4), "<U2") + bytes(96),
        header((10**18, 10**18, 0)),
        b"\x93NUMPY\x02\x00\xff\xff\xff\xff",
    ],
    ids=lambda data: str(len(data)),
)
def test_a_header_is_never_believed(data):
    tracemalloc.start()
    assert decode(data) is None
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1 << 20


@settings(derandomize=True, deadline=None, database=None)
@given(
    arrays.arrays(
        st.sampled_from(["<f2", "<f4", ">f4", "<f8", "?", "u1", "<i8"]),
        arrays.array_shapes(min_dims=0, min_side=0),
    ),
    st.booleans(),
)
def test_arrays_are_read_and_written_as_numpy_does(array, transpose):
    array = array.T if transpose else array
    tensor = decode(ndarray_to_bytes(array))
    np.testing.assert_array_equal(tensor.numpy(), array)
    for each in (tensor, tensor.clone()):
        np.testing.assert_array_equal(
            np.load(io.BytesIO(write_array(each))), each.numpy(), strict=True
        )


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.integers(0, 175), st.binary(max_size=4), st.integers(0, 4))
def test_damaged_bytes_are_refused_or_read_as_numpy_would(at, new, cut):
    data = ndarray_to_bytes(np.ones((3, 4), np.float32))
    data = data[:at] + new + data[at + cut :]
    if (tensor := decode(data)) is not None:
        np.testing.assert_array_equal(tensor.numpy(), np.load(io.BytesIO(data)))


def test_decoding_copies_nothing():
    data = ndarray_to_bytes(np.ones(100, np.float32))
    assert np.shares_memory(decode(data).numpy(), np.frombuffer(data, np.uint8))


def test_every_sampled_client_gets_a_verdict(api):
    watch = Watch()
    clients = nodes(
        n1=Node(lambda arrays: [header((10**12,)), arrays[1]]),
        n2=Node(crashes=True),
        n3=lambda msg, context: None,
        n4=Node(count=0),
        n5=Node(count=10**12),
    )
    result = api.run(defend(api.strategy(), [watch]), clients, rounds=1)
    verdicts = watch.outcomes[0].verdicts
    assert [v.status for v in verdicts.values()] == ["rejected", "lost", "lost", "idle"] + [
        "judged"
    ] * 4
    assert watch.outcomes[0].flagged == ["1"]
    assert "'0' is not a readable numeric array" in verdicts["1"].reasons[0]
    assert (result.train["fedsafe-flagged"], result.train["fedsafe-lost"]) == (1, 2)
    # The claim of 10**12 examples counts as three times the median, in the metrics too.
    loss = np.average([0.5, 0.6, 0.7, 0.8], weights=[51, 16, 17, 18])
    assert result.train["train_loss"] == pytest.approx(loss)


@pytest.mark.parametrize("kind", ["FedAvg", pytest.param("FedMedian", marks=OWN_RULE)])
@pytest.mark.parametrize("loss", [math.nan, math.inf, 1e300, [1.0, 2.0], "text", None])
def test_bad_metrics_cost_nobody_anything(api, kind, loss):
    if isinstance(loss, str if api.name == "message" else list):
        pytest.skip("this API can't carry such a value")
    metrics = {"other": math.nan} if loss is None else {"train_loss": loss}
    result = api.run(defend(api.strategy(kind), []), nodes(n1=Node(metrics=metrics)))
    expected = api.run(api.strategy(kind), nodes(n1=Node(metrics={"train_loss": 0.5})))
    assert same(result, expected)
    assert result.train["train_loss"] == pytest.approx(expected.train["train_loss"])
    assert "other" not in result.train


@pytest.mark.parametrize(
    "claim",
    [{"loss": math.nan}, {"score": math.inf}, {"num-examples": -70}, {"num-examples": 10**15}],
    ids=str,
)
def test_a_bad_evaluation_leaves_the_figures_sane(api, claim):
    result = api.run(defend(api.strategy(), []), nodes(n8=Node(evaluation=claim)), rounds=1)
    assert 3.9 <= result.evaluate["loss"] <= 5.2
    assert result.evaluate["score"] == pytest.approx(0.5)


def test_evaluations_with_no_examples_give_no_figures(api):
    clients = dict.fromkeys(range(1, 4), Node(evaluation={"num-examples": 0}))
    assert api.run(defend(api.strategy(), []), clients, rounds=1).evaluate == {}


@OWN_RULE
@pytest.mark.parametrize("loss", [-1.0, 1e29])
def test_a_claimed_loss_cannot_take_over_qfedavg(loss):
    def run(loss):
        strategy = message_api.strategy("QFedAvg", client_learning_rate=0.1, q=1)
        return message_api.run(defend(strategy, []), nodes(n8=Node(metrics={"train_loss": loss})))

    assert same(run(loss), run(0.4 if loss < 0 else 1.2))


def rename(content):
    content["a"], content["m"] = content.pop("arrays"), content.pop("metrics")


def reverse(content):
    content["arrays"] = ArrayRecord(dict(reversed(list(content["arrays"].items()))))


def widen(content):
    content["arrays"] = ArrayRecord([np.float64(x) for x in content["arrays"].to_numpy_ndarrays()])


def misdeclare(content):
    content["arrays"]["0"].stype = "pickle"


@pytest.mark.parametrize("kind", ["FedAvg", OwnRule])
@pytest.mark.parametrize(
    "edit",
    [
        rename,
        reverse,
        widen,
        misdeclare,
        lambda content: content.update(more=ArrayRecord([np.ones(2)])),
        lambda content: content.update(more=MetricRecord({"x": 1})),
        lambda content: content["metrics"].update(more=1),
    ],
)
def test_an_odd_but_usable_reply_is_used(kind, edit):
    result = message_api.run(defend(message_api.strategy(kind), []), nodes(n1=edited(edit)))
    assert same(result, message_api.run(message_api.strategy(), nodes()))
    assert result.arrays[0].dtype == np.float32


def evidence(data):
    return lambda content: content.update(
        {"fedsafe.evidence": ConfigRecord({"fedsafe.evidence": data})}
    )


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda content: content.pop("metrics"), "no example count"),
        (lambda content: content.pop("arrays"), "keys differ"),
        (lambda content: content["metrics"].update({"num-examples": [1]}), "not a number"),
        (lambda content: content["metrics"].update({"num-examples": math.nan}), "not a positive"),
        (evidence(b"junk"), "evidence is unreadable"),
        (evidence(7), "not packed"),
        (evidence(bytes(MAX_EVIDENCE_BYTES + 1)), "bytes or fewer"),
        (evidence(pack({"x": torch.tensor(math.nan)})), "NaN"),
        (lambda content: content.update({"fedsafe.evidence": MetricRecord()}), "not packed"),
    ],
)
def test_a_malformed_reply_is_rejected_with_its_reason(edit, reason):
    watch = Watch()
    message_api.run(defend(message_api.strategy(), [watch]), nodes(n1=edited(edit)), rounds=1)
    assert watch.outcomes[0].flagged == ["1"]
    assert reason in watch.outcomes[0].verdicts["1"].reasons[0]


@pytest.mark.parametrize("bad", [None, [np.full(2, np.nan)], [np.ones(3)]])
def test_side_state_is_screened_and_handed_over(bad):
    class Scaffold(message_api.module.FedAvg):
        def aggregate_train(self, server_round, replies):
            self.controls = [reply.content.pop("control").to_numpy_ndarrays() for reply in replies]
            return super().aggregate_train(server_round, replies)

    def sending(control):
        return edited(lambda content: control and content.update(control=ArrayRecord(control)))

    strategy = defend(Scaffold(), [])
    clients = {1: sending(bad), 2: sending([np.ones(2)]), 3: sending([np.ones(2)])}
    assert message_api.run(strategy, clients, rounds=1).train["fedsafe-flagged"] == 1
    assert np.array_equal(strategy.controls, np.ones((2, 1, 2)))


def test_an_idle_client_is_not_blamed():
    def idle(msg, context):
        reply = message_api.client(Node())(msg, context)
        reply.content.update(arrays=msg.content["arrays"], metrics=MetricRecord())
        return reply

    watch = Watch()
    message_api.run(defend(OwnRule(), [watch]), nodes(n1=idle), rounds=1)
    assert watch.outcomes[0].verdicts["1"].status == "idle"
    assert not watch.outcomes[0].flagged


def test_monitor_mode_hands_over_the_very_replies_and_survives_them():
    strategy = defend(OwnRule(), {"defenses": [], "mode": "monitor"})
    clients = nodes(n1=Node(lambda arrays: [x * np.nan for x in arrays]))
    assert np.isnan(message_api.run(strategy, clients).arrays[0]).all()
    assert len(strategy.seen) == 8
