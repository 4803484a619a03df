"""Federated LoRA tuning of the tiny language model, written the way FedML's users write it."""

from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path

import peft
import torch
from fedml.core import ClientTrainer

from fedml_tasks import Aggregator
from fedsafe_plugins.models.llm.model import load_model
from fedsafe_plugins.models.llm.training import add_lora
from tiny_llm import UNWANTED, WANTED, labelled_batch

STEPS, RATE = 4, 3e-3


class SharesAdapter:
    def get_model_params(self):
        return OrderedDict(peft.get_peft_model_state_dict(self.model))

    def set_model_params(self, state):
        peft.set_peft_model_state_dict(self.model, state)


class LoraAggregator(SharesAdapter, Aggregator):
    pass


class LoraTrainer(SharesAdapter, ClientTrainer):
    def __init__(self, model, args, task, batches):
        super().__init__(model, args)

    def train(self, batches, device, args):
        optimizer = torch.optim.AdamW([p for p in self.model.parameters() if p.requires_grad], RATE)
        for batch in batches:
            self.model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()


@dataclass(frozen=True)
class Spoilers:
    """The last client trains on spoilers, which the model has learnt to refuse."""

    folder: Path
    seed: int = 99
    counts = (STEPS,) * 3
    rounds = 2
    trainer = LoraTrainer

    def language_model(self):
        lora = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"])
        return add_lora(load_model(self.folder), lora, self.seed)

    def model(self):
        return self.language_model().network

    def batches(self, slot):
        examples = (WANTED[100:150], WANTED[150:], UNWANTED[100:])[slot]
        model = load_model(self.folder)
        return [labelled_batch(model, example) for example in examples[:STEPS]]
