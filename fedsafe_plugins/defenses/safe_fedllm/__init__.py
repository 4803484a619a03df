"""Safe-FedLLM: a linear probe on LoRA updates, and the weights that follow from it.

`train_probe` (in `.simulation`) and `EvidenceCallback` (in `.callback`) need transformers.
"""

from fedsafe_plugins.defenses.safe_fedllm.defense import SafeFedLLM
from fedsafe_plugins.defenses.safe_fedllm.probe import LoraProbe
from fedsafe_plugins.defenses.safe_fedllm.recording import record_loop
from fedsafe_plugins.defenses.safe_fedllm.steps import STEPS

__all__ = ["STEPS", "LoraProbe", "SafeFedLLM", "record_loop"]
