"""Safe-FedLLM: a linear probe on LoRA updates, and the weights that follow from it.

`train_probe` (in `.fit.simulation`) and `EvidenceCallback` (in `.callback`) need transformers.
"""

from fedsafe_plugins.defenses.safe_fedllm.client.recording import record_loop
from fedsafe_plugins.defenses.safe_fedllm.client.steps import STEPS
from fedsafe_plugins.defenses.safe_fedllm.plugin import SafeFedLLM
from fedsafe_plugins.defenses.safe_fedllm.probe import LoraProbe

__all__ = ["STEPS", "LoraProbe", "SafeFedLLM", "record_loop"]
