"""What Flower's own example apps do, in small. docs/real-apps.md names the app for each."""

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg
from torch import nn

import fedsafe_flower
from fedsafe_plugins import ConfigError, FedSafeError
from fedsafe_plugins.defenses.fedrace import class_representations
from flower_apis import APIS, Evidence, Node, Watch, nodes
from flower_local import LocalGrid

FEDRACE = {"name": "fedrace", "rule": "paper"}
message_api = APIS["message"]


def examples(seed, classes=3):
    labels = torch.arange(60) % classes
    noise = torch.randn(60, 4, generator=torch.Generator().manual_seed(seed))
    return 2 * torch.eye(4)[labels] + 0.5 * noise, labels


class Net(nn.Module):
    def __init__(self, outputs=3):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, outputs))

    def forward(self, x):
        return self.layers(x)


def train(model, inputs, labels):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for _ in range(5):
        optimizer.zero_grad()
        logits = model(inputs)
        logits = nn.functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits
        nn.functional.cross_entropy(logits, labels).backward()
        optimizer.step()


def content_of(arrays, **more):
    metrics = MetricRecord({"num-examples": 60})
    return RecordDict({"arrays": ArrayRecord(arrays), "metrics": metrics, **more})


def run(config, client, start, rounds=1, kind=FedAvg, clients=8):
    strategy = fedsafe_flower.defend(kind(fraction_evaluate=0, min_evaluate_nodes=0), config)
    grid = LocalGrid(dict.fromkeys(range(1, clients + 1), client))
    result = strategy.start(grid, ArrayRecord(start), rounds)
    assert not [reply.error for reply in grid.received if reply.has_error()]
    return result


SHARED = {
    "a submodule's": lambda model: model.layers.state_dict(),
    "all by position": lambda model: [x.numpy() for x in model.state_dict().values()],
}


@pytest.mark.parametrize("shared", SHARED.values(), ids=SHARED)
def test_evidence_is_of_the_received_arrays_whatever_they_are_called(shared):
    def client(msg, context):
        model = Net()
        train(model, *examples(0))
        content = content_of(shared(model))
        reply = fedsafe_flower.reply_with_evidence(content, msg, model, [examples(0)])
        assert ArrayRecord(shared(model)) == content["arrays"] != msg.content["arrays"]
        return reply

    evidence = Evidence()
    run([FEDRACE, evidence], client, shared(Net()))
    expected = class_representations(Net(), [examples(0)])
    torch.testing.assert_close(dict(evidence.seen["1"]), expected)


def test_arrays_that_fit_two_submodules_are_not_guessed_at():
    twins = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))

    def client(msg, context):
        content = content_of(twins[1].state_dict())
        with pytest.raises(ConfigError, match=r"can't be matched.*fedsafe_flower\.recording"):
            fedsafe_flower.reply_with_evidence(content, msg, twins, [examples(0)])
        raise RuntimeError("refused")

    strategy = fedsafe_flower.defend(FedAvg(fraction_evaluate=0, min_evaluate_nodes=0), [FEDRACE])
    grid = LocalGrid(dict.fromkeys(range(1, 9), client))
    with pytest.raises(FedSafeError):
        strategy.start(grid, ArrayRecord(twins[1].state_dict()), 1)
    assert {reply.error.reason for reply in grid.received} == {repr(RuntimeError("refused"))}


@pytest.mark.parametrize(
    "as_batches",
    [
        pytest.param(lambda x, y: [{"data": x, "targets": y}], id="targets"),
        pytest.param(lambda x, y: [{"img": x, "fine_label": y + 1, "label": y}], id="more labels"),
        pytest.param(lambda x, y: [(x[:0], y[:0]), (x, y)], id="an empty Poisson sample"),
    ],
)
def test_batches_as_apps_make_them(as_batches):
    torch.testing.assert_close(
        class_representations(Net(), as_batches(*examples(0))),
        class_representations(Net(), [examples(0)]),
    )


def test_columns_that_the_model_does_not_take_are_named():
    inputs, labels = examples(0)
    with pytest.raises(FedSafeError, match=r"'img', 'writer'.*\(inputs, labels\)"):
        class_representations(Net(), [{"img": inputs, "writer": labels, "label": labels}])


def test_a_strategy_that_reads_a_flag_and_counts_bytes_gets_real_replies():
    seen = []

    class Exclusive(FedAvg):
        def aggregate_train(self, server_round, replies):
            for reply in replies:
                [config] = reply.content.config_records.values()
                seen.append((config["trained"], reply.content["arrays"].count_bytes()))
            return super().aggregate_train(server_round, replies)

    def client(msg, context):
        model, busy, data = Net(), context.node_id > 1, examples(0)
        if busy:
            train(model, *data)
        content = content_of(model.state_dict(), config=ConfigRecord({"trained": busy}))
        if not busy:
            content["metrics"] = MetricRecord()
        return fedsafe_flower.reply_with_evidence(content, msg, model, [data])

    watch = Watch()
    run([FEDRACE, watch], client, Net().state_dict(), kind=Exclusive)
    assert watch.outcomes[0].verdicts["1"].status == "idle"
    assert seen == [(True, ArrayRecord(Net().state_dict()).count_bytes())] * 7


def _zeros():
    model = nn.Linear(4, 3)
    nn.utils.vector_to_parameters(torch.zeros(15), model.parameters())
    return model


# A model, the order of its arrays in a message, and whether matrices are transposed there.
LAYOUTS = {
    "Keras": (Net, [0, 1, 2, 3], True, "'2', of 3 classes, stored as [features, classes]"),
    "JAX": (Net, [1, 0, 3, 2], True, "'3', of 3 classes, stored as [features, classes]"),
    "zero start": (_zeros, [0, 1], False, "'0', of 3 classes, stored as [classes, features]"),
    "one logit": (lambda: Net(1), [0, 1, 2, 3], False, "'2', of 2 classes"),
}


@pytest.mark.parametrize(("build", "order", "transposed", "found"), LAYOUTS.values(), ids=LAYOUTS)
def test_auto_finds_a_label_flipper_in_unnamed_arrays(build, order, transposed, found, caplog):
    def views(model):
        arrays = [x.numpy() for x in model.state_dict().values()]
        return [arrays[i].T if transposed else arrays[i] for i in order]

    def client(msg, context):
        model = build()
        for own, new in zip(views(model), msg.content["arrays"].to_numpy_ndarrays(), strict=True):
            own[...] = new
        inputs, labels = examples(context.node_id, 2 if "2 classes" in found else 3)
        train(model, inputs, labels.roll(1) if context.node_id == 1 else labels)
        return Message(content_of(views(model)), reply_to=msg)

    watch = Watch()
    # A single output is read as two classes only if its layer is named.
    auto = {"name": "auto", "head": "2" if "2 classes" in found else None}
    run([auto, watch], client, views(build()), rounds=3)
    assert found in caplog.text
    assert {id_ for outcome in watch.outcomes for id_ in outcome.flagged} == {"1"}


@pytest.fixture
def flagged_with_own_heads():
    """Who is flagged in each round, when clients keep their head and client 1 flips labels."""
    heads = {}

    def client(msg, context):
        model = Net()
        model.load_state_dict(msg.content["arrays"].to_torch_state_dict())
        model.layers[2] = heads.setdefault(context.node_id, model.layers[2])
        inputs, labels = examples(context.node_id)
        train(model, inputs, labels.roll(1) if context.node_id == 1 else labels)
        return Message(content_of(model.state_dict()), reply_to=msg)

    watch = Watch()
    run(["auto", watch], client, Net().state_dict(), rounds=5)
    return [list(outcome.flagged) for outcome in watch.outcomes]


def test_clients_that_put_back_their_own_head_are_not_blamed_for_it(flagged_with_own_heads):
    assert {id_ for flagged in flagged_with_own_heads for id_ in flagged} == {"1"}


@pytest.mark.xfail(strict=True, reason="auto takes a client that repeats itself for an honest one")
def test_a_label_flipper_stays_out_while_it_flips(flagged_with_own_heads):
    assert flagged_with_own_heads == [["1"]] * 5


def test_with_two_replies_a_vote_ends_in_an_error_and_the_gate_works(api):
    def distance(state):
        return sum((tensor - 1).square().sum() for tensor in state.values())

    clients = nodes(2, n2=Node(lambda arrays: [x - 50 for x in arrays]))
    with pytest.raises(FedSafeError, match="needs 3 usable replies"):
        api.run(fedsafe_flower.defend(api.strategy(), "median"), clients)
    gate = [{"name": "validation-gate", "evaluate": distance}]
    result = api.run(fedsafe_flower.defend(api.strategy(), gate), clients)
    assert result.train["fedsafe-flagged"] == 1
    assert all(np.abs(x).max() < 10 for x in result.arrays)
