"""A client. Its two fedsafe lines are needed only at the step and shadow levels."""

from pathlib import Path
from tempfile import TemporaryDirectory

import peft
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

import fedsafe_flower
from peft_app.task import load_model, make_trainer

app = ClientApp()


@app.train()
def train(msg: Message, context: Context) -> Message:
    settings = context.run_config
    data = Path(str(settings["folder"]), f"client-{context.node_config['partition-id']}.jsonl")
    model = load_model(str(settings["model"]))
    peft.set_peft_model_state_dict(model, msg.content.array_records["arrays"].to_torch_state_dict())
    seed = int(str(msg.content["config"]["server-round"]))

    with TemporaryDirectory() as scratch:
        trainer = make_trainer(model, data, settings, seed, scratch)
        with fedsafe_flower.recording(msg, model, trainer=trainer) as evidence:
            loss = trainer.train().training_loss

    content = RecordDict(
        {
            "arrays": ArrayRecord(peft.get_peft_model_state_dict(model)),
            "metrics": MetricRecord({"loss": loss, "num-examples": len(trainer.train_dataset)}),
        }
    )
    return fedsafe_flower.attach_evidence(Message(content, reply_to=msg), evidence)
