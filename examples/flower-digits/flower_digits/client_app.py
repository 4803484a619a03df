"""The clients. The first `attackers` of them send their update reversed and enlarged."""

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

import fedsafe_flower
from flower_digits import task

app = ClientApp()


@app.train()
def train(msg: Message, context: Context) -> Message:
    index = context.node_config["partition-id"]
    loader = task.partition(index, context.node_config["num-partitions"])
    received = msg.content["arrays"].to_torch_state_dict()
    model = task.network()
    model.load_state_dict(received)
    task.train(model, loader)

    state = model.state_dict()
    if index < context.run_config["attackers"]:
        state.update({key: old - 4 * (state[key] - old) for key, old in received.items()})

    metrics = MetricRecord({"num-examples": len(loader.dataset)})
    content = RecordDict({"arrays": ArrayRecord(state), "metrics": metrics})
    # The app's one changed line. It was: return Message(content, reply_to=msg)
    return fedsafe_flower.reply_with_evidence(content, msg, model, loader)
