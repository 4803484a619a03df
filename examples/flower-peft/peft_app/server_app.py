"""The server: FedAvg over LoRA adapters, with one line of defense."""

from pathlib import Path

import peft
from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

import fedsafe_flower
from peft_app.task import load_model

CLIENTS = 4

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    settings = context.run_config
    folder = Path(str(settings["folder"]))
    strategy = FedAvg(fraction_evaluate=0.0, min_train_nodes=CLIENTS, min_available_nodes=CLIENTS)
    strategy = fedsafe_flower.defend(strategy, folder / "guard.yaml")

    # This adapter's random start doesn't matter: `start` swaps in the probe's.
    model = load_model(str(settings["model"]))
    arrays = ArrayRecord(peft.get_peft_model_state_dict(model))
    result = strategy.start(grid, arrays, num_rounds=int(settings["rounds"]))

    peft.set_peft_model_state_dict(model, result.arrays.to_torch_state_dict())
    model.save_pretrained(folder / "adapter")
