"""A drill in one Ray simulation, resumed in a second, whose node ids are all new."""

import sys

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

NODES = 6
client = ClientApp()


@client.train()
def train(msg, context):
    index = context.node_config["partition-id"]
    (weights,) = msg.content["arrays"].to_numpy_ndarrays()
    step = 1 + np.random.default_rng(index).normal(size=weights.shape)
    # Each partition has its own share of the mean, which shows in the log.
    metrics = MetricRecord({"num-examples": 10 + index})
    content = RecordDict({"arrays": ArrayRecord([weights + step]), "metrics": metrics})
    return Message(content, reply_to=msg)


def simulate(rounds):
    import fedsafe_flower

    server = ServerApp()

    @server.main()
    def main(grid, context):
        drill = {"attack": "ipma", "clients": [3]}  # a partition, since node ids are random
        config = {"output_dir": sys.argv[1], "resume": True, "drill": drill}
        strategy = fedsafe_flower.defend(FedAvg(min_train_nodes=NODES, fraction_evaluate=0), config)
        strategy.start(grid, ArrayRecord([np.zeros(500)]), rounds)

    resources = {"init_args": {"num_cpus": 1}, "client_resources": {"num_cpus": 1}}
    run_simulation(server, client, NODES, backend_config=resources)


if __name__ == "__main__":
    simulate(1)
    simulate(2)
