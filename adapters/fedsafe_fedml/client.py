"""A client: it records what the server's defenses ask for, and sends that with its update."""

from collections.abc import Callable
from typing import Any

from fedsafe_fedml import wire
from fedsafe_fedml.setups import check_setup, sends_evidence
from fedsafe_plugins import Evidence, Installation, Training, Values, record_evidence


class Recorder:
    """Wraps a ClientTrainer: set `instructions` before it trains, and read `evidence` after."""

    def __init__(self, installation: Installation, args: Any, trainer: Any) -> None:
        self.instructions: Values = {}
        self.evidence: Evidence = {}
        self._trainer = trainer
        if sends_evidence(args):
            installation.wrap(trainer, "train", self._train)

    def _train(self, stock: Callable[..., Any], train_data: Any, *rest: Any) -> Any:
        instructions, self.instructions = self.instructions, {}
        training = Training(self._trainer.model, batches=train_data)
        with record_evidence(instructions, training) as self.evidence:
            return stock(train_data, *rest)


def build_client(
    installation: Installation,
    stock: Callable[..., None],
    manager: Any,
    args: Any,
    worker: Any,
    *rest: Any,
) -> None:
    """Stands in for the constructor of a client's message loop."""
    check_setup(args)
    installation.act_as_client()
    stock(manager, args, worker, *rest)
    trainer = worker.trainer.trainer if args.training_type == "cross_silo" else worker.trainer
    recorder = Recorder(installation, args, trainer)

    def receive(stock: Callable[..., None], kind: object, message: Any) -> None:
        if wire.has_model(message):
            recorder.instructions = wire.decode(message.get(wire.FIELD))
        stock(kind, message)

    def send(stock: Callable[..., None], message: Any) -> None:
        if wire.has_model(message):
            message.add(wire.FIELD, wire.encode(recorder.evidence))
        stock(message)

    installation.wrap(manager, "receive_message", receive)
    installation.wrap(manager, "send_message", send)
