"""A plain Flower server. Its defense is in pyproject.toml."""

import torch
from flwr.app import ArrayRecord, Context, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from flower_digits import task

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    torch.manual_seed(0)
    model = task.network()

    def evaluate(server_round: int, arrays: ArrayRecord) -> MetricRecord:
        model.load_state_dict(arrays.to_torch_state_dict())
        return MetricRecord({"accuracy": task.accuracy(model)})

    strategy = FedAvg(
        min_train_nodes=context.run_config["clients"], fraction_evaluate=0, min_evaluate_nodes=0
    )
    start = ArrayRecord(model.state_dict())
    strategy.start(grid, start, context.run_config["rounds"], evaluate_fn=evaluate)
    print(f"Final accuracy: {task.accuracy(model):.3f}")
