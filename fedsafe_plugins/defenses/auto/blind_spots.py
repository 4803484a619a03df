"""What `auto` can't see in a setup, and the setting that helps."""

from fedsafe_hooks import Host, State
from fedsafe_plugins.defenses.auto.measurements import LEAST_PEERS
from fedsafe_plugins.models.classifier.head import Head

BACKDOORS = (
    "It misses many backdoors that are planted quietly from the first round, because they look "
    "like the updates of an unusual site. If your sites are alike, list `nnm` and `median` too, "
    "which stop more of them at a cost to unusual sites."
)
NO_CLASSES = (
    "It found no last layer whose outputs are classes, so it sees less of wrong labels and "
    "backdoors. If the model is a classifier, set `head` to that layer's key prefix. If it is not, "
    "set `head: none`."
)
FINE_TUNING = (
    "It can't see ordinary fine-tuning on harmful text. For a language model, list `live-probe` "
    "or `safe-fedllm` too."
)
FEW_CLIENTS = (
    f"With fewer than {LEAST_PEERS} replies per round, it can compare a client only with its own "
    "past, and may miss one that is bad from the start. List `validation-gate` too, or sample "
    "more clients: fraction_train in Flower, client_num_per_round in FedML, --sample_clients in "
    "OpenFedLLM."
)


def blind_spots(state: State, head: Head | None, has_no_classes: bool, host: Host) -> list[str]:
    """`has_no_classes` says that the operator has set `head: none`."""
    is_adapter = any("lora_" in key for key in state)
    applies = {
        FEW_CLIENTS: (host.clients_per_round or LEAST_PEERS) < LEAST_PEERS,
        FINE_TUNING: is_adapter and not head,
        NO_CLASSES: not (head or has_no_classes or is_adapter),
        BACKDOORS: True,
    }
    return [sentence for sentence, holds in applies.items() if holds]
