"""Every installed defense gives the bare engine's verdicts and model inside Flower's FedAvg."""

import pytest
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

import fedsafe_flower
from fedsafe_plugins import ConfigError
from flower_apis import APIS
from flower_local import LocalGrid
from recorded_rounds import CASES

# The older API has neither tensor names nor a second exchange.
REFUSED_BY_OLDER = {"flshield": "second exchange", "live-probe": "LoRA", "safe-fedllm": "LoRA"}


def as_arrays(state):
    return [tensor.numpy() for tensor in state.values()]


def message_client(case, slot):
    app = ClientApp()

    @app.train()
    def train(msg, context):
        model = case.model()
        model.load_state_dict(msg.content["arrays"].to_torch_state_dict())
        with fedsafe_flower.recording(msg, model, case.batches(slot)) as evidence:
            state = case.train(model, msg.content["config"]["server-round"] - 1, slot)
        metrics = MetricRecord({"num-examples": case.counts[slot]})
        content = RecordDict({"arrays": ArrayRecord(state), "metrics": metrics})
        return fedsafe_flower.attach_evidence(Message(content, reply_to=msg), evidence)

    @app.query("fedsafe")
    def query(msg, context):
        return fedsafe_flower.answer(msg, case.model(), case.batches(slot))

    return app


def older_client(case, slot):
    class Client(NumPyClient):
        def fit(self, parameters, config):
            model = case.model()
            tensors = map(torch.from_numpy, parameters)
            model.load_state_dict(dict(zip(model.state_dict(), tensors, strict=True)))
            with fedsafe_flower.recording(config, model, case.batches(slot)) as evidence:
                state = case.train(model, config["round"], slot)
            return as_arrays(state), case.counts[slot], fedsafe_flower.attach_evidence({}, evidence)

    return ClientApp(lambda context: Client().to_client())


def nodes(case, client):
    return {slot + 1: client(case, slot) for slot in range(len(case.counts))}


@pytest.mark.parametrize("name", CASES)
def test_message_api(name, tmp_path):
    case = CASES[name]
    clients = nodes(case, message_client)
    strategy = fedsafe_flower.defend(FedAvg(fraction_evaluate=0), case.config(tmp_path))
    result = strategy.start(LocalGrid(clients), ArrayRecord(case.model().state_dict()), case.rounds)
    case.check(tmp_path, result.arrays.to_torch_state_dict(), clients)


def play_older(case, folder):
    api, start, clients = APIS["older"], case.model().state_dict(), nodes(case, older_client)
    strategy = api.strategy(
        start=as_arrays(start),
        fraction_evaluate=0,
        min_available_clients=len(clients),
        on_fit_config_fn=lambda number: {"round": number - 1},
    )
    run = api.run(fedsafe_flower.defend(strategy, case.config(folder)), clients, rounds=case.rounds)
    case.check(folder, dict(zip(start, map(torch.from_numpy, run.arrays), strict=True)), clients)


@pytest.mark.parametrize("name", [name for name in CASES if name not in REFUSED_BY_OLDER])
def test_older_api(name, tmp_path):
    play_older(CASES[name], tmp_path)


@pytest.mark.parametrize("name", REFUSED_BY_OLDER)
def test_older_api_refuses_the_rest(name, tmp_path):
    with pytest.raises(ConfigError, match=f"{name}.*{REFUSED_BY_OLDER[name]}"):
        play_older(CASES[name], tmp_path)
