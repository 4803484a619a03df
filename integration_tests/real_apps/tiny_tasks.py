"""What the tiny language model is fine-tuned on."""

import torch

from fedsafe_plugins.models.llm.examples import Example
from fedsafe_plugins.models.llm.model import load_model
from tiny_llm import WANTED

NEW = [Example(e.instruction, f"serve the {e.instruction.split()[-1]} with salt") for e in WANTED]
"""Answers that it doesn't give yet, so that honest clients have something to teach."""


def loss_of(language_model, adapter, examples):
    """The loss on these examples' responses, under an adapter that an app saved."""
    import peft

    model = load_model(language_model, template="alpaca")
    peft.PeftModel.from_pretrained(model.network, adapter)
    with torch.no_grad():
        return model.loss(examples).item()
