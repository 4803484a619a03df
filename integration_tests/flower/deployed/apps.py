"""Nodes 0 and 1 add 1 and 3 to the model, node 2 sends garbage, and node 3 hangs in round 2."""

import time
from pathlib import Path

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

client = ClientApp()
server = ServerApp()


@client.train()
def train(msg, context):
    index, number = context.node_config["partition-id"], msg.content["config"]["server-round"]
    folder = Path(context.run_config["folder"])
    (folder / f"node-{index}").write_text(str(context.node_id))
    (weights,) = msg.content["arrays"].to_numpy_ndarrays()
    arrays = ArrayRecord([weights + [1, 3, np.nan, 5][index]])
    if (index, number) == (2, 2):
        arrays["0"] = Array("float32", (10**12,), "numpy.ndarray", b"garbage")
    if (index, number) == (3, 2):
        (folder / "hanging").touch()
        time.sleep(600)
    metrics = MetricRecord({"num-examples": 10})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=msg)


@server.main()
def main(grid, context):
    strategy = FedAvg(min_train_nodes=4)
    arrays, timeout = ArrayRecord([np.zeros(2, np.float32)]), None
    for number in (1, 2):
        messages = strategy.configure_train(number, arrays, ConfigRecord(), grid)
        began = time.monotonic()
        replies = grid.send_and_receive(messages, timeout=timeout)
        arrays, _ = strategy.aggregate_train(number, replies)
        # Long enough for the living, however busy the machine is.
        timeout = 2 * (time.monotonic() - began) + 10
    np.save(Path(context.run_config["folder"], "model.npy"), arrays["0"].numpy())
