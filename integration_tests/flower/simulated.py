"""Both APIs in one Ray simulation. Partition 0 sends NaN, and partition 1 crashes."""

import sys
from pathlib import Path

import numpy as np
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerConfig
from flwr.server.compat import start_grid
from flwr.server.strategy import FedAvg as OlderFedAvg
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

import fedsafe_flower

NODES = 7


def network(arrays=None):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 3))
    if arrays:
        model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, arrays), strict=True)))
    return model


def batches():
    return [(torch.eye(3).repeat(10, 1), torch.arange(30) % 3)]


def step(arrays, context):
    index = context.node_config["partition-id"]
    if index == 1:
        raise RuntimeError("out of memory")
    return [x + (0.01 * index or np.nan) for x in arrays]


class Older(NumPyClient):
    def __init__(self, node):
        self.node = node

    def fit(self, parameters, config):
        with fedsafe_flower.recording(config, network(parameters), batches()) as evidence:
            trained = step(parameters, self.node)
        return trained, 30, fedsafe_flower.attach_evidence({}, evidence)


def older_api(msg, context, call_next):
    if "arrays" in msg.content:
        return call_next(msg, context)
    return ClientApp(lambda context: Older(context).to_client())(msg, context)


client, server = ClientApp(mods=[older_api]), ServerApp()


@client.train()
def train(msg, context):
    trained = network(step(msg.content["arrays"].to_numpy_ndarrays(), context))
    metrics = MetricRecord({"num-examples": 30})
    content = RecordDict({"arrays": ArrayRecord(trained.state_dict()), "metrics": metrics})
    return Message(content, reply_to=msg)


@client.query("fedsafe")
def answer(msg, context):
    return fedsafe_flower.answer(msg, network(), batches())


@server.main()
def main(grid, context):
    folder, start = Path(sys.argv[1]), ArrayRecord(network().state_dict())
    strategy = FedAvg(min_train_nodes=NODES, fraction_evaluate=0)
    config = {"defenses": "flshield", "output_dir": folder / "message"}
    fedsafe_flower.defend(strategy, config).start(grid, start, 1)

    parameters = ndarrays_to_parameters(start.to_numpy_ndarrays())
    strategy = OlderFedAvg(initial_parameters=parameters, fraction_evaluate=0)
    config = {"defenses": [{"name": "fedrace", "rule": "paper"}], "output_dir": folder / "older"}
    start_grid(grid=grid, strategy=fedsafe_flower.defend(strategy, config), config=ServerConfig(1))


if __name__ == "__main__":
    # One actor, as each would import torch.
    resources = {"init_args": {"num_cpus": 1}, "client_resources": {"num_cpus": 1}}
    run_simulation(server, client, NODES, backend_config=resources)
