"""Instructions, evidence and questions, between real ClientApps and a strategy."""

import flwr.clientapp.mod
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import LocalDpMod
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

import fedsafe_flower
from fedsafe_plugins import ConfigError
from fedsafe_plugins.defenses.fedrace import class_representations
from flower_apis import APIS, Evidence, Watch
from flower_local import LocalGrid

FEDRACE = {"name": "fedrace", "rule": "paper"}
LOCAL_DP = {"clipping_norm": 10, "sensitivity": 0.001, "epsilon": 1, "delta": 0.1}
older = APIS["older"]


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3))


def batches(node_id):
    labels = torch.arange(30) % 3
    noise = torch.randn(30, 3, generator=torch.Generator().manual_seed(node_id))
    return [(3 * torch.eye(3)[labels] + 0.3 * noise, labels)]


def train(model, node_id):
    """Node 1 climbs the loss."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, maximize=node_id == 1)
    for inputs, labels in batches(node_id) * 5:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()


def client_app(mods=None, answers=True, **options):
    app = ClientApp()

    @app.train(mods=mods)
    def _(msg, context):
        (config,) = msg.content.config_records.values()
        assert config["lr"] == 0.1
        model = network()
        model.load_state_dict(msg.content["arrays"].to_torch_state_dict())
        train(model, context.node_id)
        arrays = ArrayRecord(model.state_dict())
        content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 30})})
        data = batches(context.node_id)
        reply = fedsafe_flower.reply_with_evidence(content, msg, model, data, **options)
        assert ArrayRecord(model.state_dict()) == arrays
        return reply

    if answers:

        @app.query("fedsafe")
        def _(msg, context):
            return fedsafe_flower.answer(msg, network(), batches(context.node_id), **options)

    return app


def run(config, app, strategy=None):
    grid = LocalGrid(dict.fromkeys(range(1, 9), app))
    train_config = ConfigRecord({"lr": 0.1})
    strategy = fedsafe_flower.defend(
        strategy or FedAvg(fraction_evaluate=0, min_evaluate_nodes=0), config
    )
    strategy.start(grid, ArrayRecord(network().state_dict()), 1, train_config=train_config)
    assert set(train_config) == {"lr", "server-round"}
    return grid


def assert_as_received(evidence):
    torch.testing.assert_close(
        dict(evidence.seen["2"]), class_representations(network(), batches(2))
    )


def test_one_line_sends_evidence_of_the_model_as_received():
    evidence, watch = Evidence(), Watch()
    run([FEDRACE, evidence, watch], client_app())
    assert_as_received(evidence)
    assert watch.outcomes[0].flagged == ["1"]


@pytest.mark.parametrize("mode", ["enforce", "monitor"])
def test_the_apps_code_never_meets_evidence(mode):
    class Looking(FedAvg):
        def aggregate_train(self, server_round, replies):
            self.records = {name for reply in replies for name in reply.content}
            return super().aggregate_train(server_round, replies)

    strategy = Looking(fraction_evaluate=0, min_evaluate_nodes=0)
    grid = run({"defenses": [FEDRACE], "mode": mode}, client_app(), strategy)
    assert "fedsafe.evidence" in grid.received[0].content
    assert strategy.records == {"arrays", "metrics"}


def test_nothing_travels_unless_a_defense_asks():
    grid = run("median", client_app())
    assert set(grid.sent[0].content["config"]) == {"lr", "server-round"}
    assert set(grid.received[0].content) == {"arrays", "metrics"}


def run_older(config, mods=None):
    class Client(NumPyClient):
        def __init__(self, node_id):
            self.node_id = node_id

        def fit(self, parameters, config):
            model = network()
            with fedsafe_flower.recording(config, model, batches(self.node_id)) as evidence:
                train(model, self.node_id)
            arrays = [x.numpy() for x in model.state_dict().values()]
            return arrays, 30, fedsafe_flower.attach_evidence({"loss": 1.0}, evidence)

    app = ClientApp(lambda context: Client(context.node_id).to_client(), mods)
    start = [x.numpy() for x in network().state_dict().values()]
    strategy = fedsafe_flower.defend(older.strategy(start=start, fraction_evaluate=0), config)
    return older.run(strategy, dict.fromkeys(range(1, 9), app), rounds=1)


def test_recording_works_in_the_older_api():
    evidence, watch = Evidence(), Watch()
    result = run_older([FEDRACE, evidence, watch])
    assert_as_received(evidence)
    assert watch.outcomes[0].flagged == ["1"]
    assert "fedsafe.evidence" not in result.train


def test_the_older_local_privacy_mod_withholds_evidence():
    with pytest.raises(ConfigError, match="no client sent it"):
        run_older([FEDRACE], [LocalDpMod(**LOCAL_DP)])


@pytest.mark.skipif(not hasattr(flwr.clientapp.mod, "LocalDpMod"), reason="added in 1.22")
@pytest.mark.parametrize(
    ("defense", "error"), [(FEDRACE, "no client sent it"), ("flshield", "no client answered")]
)
def test_local_privacy_withholds_evidence_and_answers_unless_asked(defense, error):
    mods = [flwr.clientapp.mod.LocalDpMod(**LOCAL_DP)]
    with pytest.raises(ConfigError, match=error):
        run([defense], client_app(mods))
    assert (
        "fedsafe.evidence"
        in run([defense], client_app(mods, despite_local_dp=True)).received[-1].content
    )


def test_clients_answer_a_second_exchange():
    watch = Watch()
    grid = run(["flshield", watch], client_app())
    assert [m.metadata.message_type for m in grid.sent] == ["train"] * 8 + ["query.fedsafe"] * 8
    assert "1" in watch.outcomes[0].flagged
    assert not watch.outcomes[0].skipped


def test_a_question_travels_as_an_array_because_flower_chunks_only_those():
    content = run("flshield", client_app()).sent[-1].content
    assert not content.config_records
    assert list(content.array_records) == ["arrays", "fedsafe.question"]


def test_clients_that_never_answer_are_told_how():
    with pytest.raises(ConfigError, match=r'No query function.*@app.query\("fedsafe"\)'):
        run("flshield", client_app(answers=False))
