"""A client: it records what the server's defenses ask for, and sends that with its update."""

from base64 import b64decode
from collections.abc import Callable
from typing import Any

from fedsafe_fedml import wire
from fedsafe_fedml.setups import consents, sends_evidence
from fedsafe_plugins import Evidence, Installation, Training, Values, record_evidence, unpack


class Recorder:
    """Wraps a ClientTrainer: set `instructions` before it trains, and read `evidence` after."""

    def __init__(self, installation: Installation, args: Any, trainer: Any) -> None:
        self.instructions: Values = {}
        self.evidence: Evidence = {}
        self._trainer = trainer
        self._consents = consents(args)
        if sends_evidence(args):
            installation.wrap(trainer, "train", self._train)

    def _train(self, stock: Callable[..., Any], train_data: Any, device: Any, *rest: Any) -> Any:
        instructions, self.instructions = self.instructions, {}
        # FedML parks the model on the CPU, and its trainer moves it only after recording begins.
        if instructions and all(x.is_cpu for x in self._trainer.model.parameters()):
            self._trainer.model.to(device)
        training = Training(self._trainer.model, batches=train_data)
        with record_evidence(
            instructions, training, despite_local_dp=self._consents
        ) as self.evidence:
            return stock(train_data, device, *rest)


def build_helper(installation: Installation, stock: Callable[..., None], *arguments: Any) -> None:
    """Stands in for the constructor of a silo's further processes, which only help it train."""
    installation.act_as_client()
    stock(*arguments)


def build_client(
    installation: Installation,
    stock: Callable[..., None],
    manager: Any,
    args: Any,
    worker: Any,
    *rest: Any,
) -> None:
    """Stands in for the constructor of a client's message loop."""
    installation.act_as_client()
    stock(manager, args, worker, *rest)
    cross_silo = args.training_type == "cross_silo"
    recorder = Recorder(installation, args, (worker.trainer if cross_silo else worker).trainer)
    first_round = 0

    def receive(stock: Callable[..., None], kind: object, message: Any) -> None:
        nonlocal first_round
        first_round = message.get(wire.FIRST_ROUND) or 0
        if wire.has_model(message):
            text = message.get(wire.FIELD)
            recorder.instructions = unpack(b64decode(text)) if text else {}
        stock(kind, message)
        # An MPI client looks for the run's end only from its second round on.
        if not cross_silo and first_round == args.comm_round - 1 > 0:
            manager.finish()

    def train(stock: Callable[[int], Any], round_idx: int) -> Any:
        # The first message sets a client's count to 0, also in a resumed run.
        if first_round:
            round_idx = (manager if cross_silo else args).round_idx = first_round
        return stock(round_idx)

    def send(stock: Callable[..., None], message: Any) -> None:
        if wire.has_model(message):
            message.add(wire.FIELD, wire.encode(recorder.evidence))
        stock(message)

    installation.wrap(manager, "receive_message", receive)
    installation.wrap(manager, "send_message", send)
    installation.wrap(worker, "train", train)
