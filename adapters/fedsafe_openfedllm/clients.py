"""The clients' side. They take turns in the script's process, so evidence waits in a list."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from fedsafe_plugins import Evidence, FedSafeError, Training, Values, record_evidence


class Clients:
    """Attaches the defenses' recorders to each trainer, and knows whose evidence is whose."""

    def __init__(self) -> None:
        self.shards: Sequence[object] = ()
        self._owner: int | None = None
        self._recorded: list[tuple[int | None, Evidence]] = []

    def note_shard(self, dataset: object) -> None:
        """A trainer isn't told its client's id, but that client's shard is drawn from before."""
        self._owner = next((i for i, shard in enumerate(self.shards) if shard is dataset), None)

    def record(self, trainer: Any, model: Any, instructions: Values) -> None:
        """Make a trainer's `train` record what the defenses ask for."""
        train, owner = trainer.train, self._owner

        def train_and_record(*args: Any, **kwargs: Any) -> Any:
            with record_evidence(instructions, Training(model, trainer=trainer)) as evidence:
                result = train(*args, **kwargs)
            self._recorded.append((owner, evidence))
            return result

        if instructions:
            trainer.train = train_and_record

    def collect_evidence(self, clients: Sequence[int]) -> dict[int, Evidence]:
        """End the round, and return its evidence by client id."""
        recorded, self._recorded = self._recorded, []
        if not recorded:
            return {}
        owners, evidence = zip(*recorded, strict=True)
        order = sorted(clients)
        if len(owners) != len(order) or any(
            owner not in (None, client) for owner, client in zip(owners, order, strict=True)
        ):
            raise FedSafeError(
                f"Clients {order} were sampled, and training ran on the shards {list(owners)}, so "
                "evidence can't be matched to clients. Train each once, in order of id."
            )
        return dict(zip(order, evidence, strict=True))


def prompt_template(call: SimpleNamespace) -> str | None:
    """The text that a trainer factory's call trains on, or None where the data doesn't show it."""
    with suppress(KeyError):  # columns or a template name of the user's own
        if hasattr(call, "formatting_prompts_func"):
            blank = {"instruction": ["{instruction}"], "response": ["{response}"]}
            text: str = call.formatting_prompts_func(blank)[0]
            return text.removesuffix(call.tokenizer.eos_token)
        # DPO's prompts are ready-made, and only some data sets get --template applied.
        chat = sys.modules["utils.conversation"].get_conv_template(call.script_args.template)
        chat.append_message(chat.roles[0], "{instruction}")
        chat.append_message(chat.roles[1], None)
        text = chat.get_prompt()
        if call.local_dataset[0]["prompt"].startswith(text.partition("{instruction}")[0]):
            return text + " {response}"
    return None
