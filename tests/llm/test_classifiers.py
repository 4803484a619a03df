"""Text classifiers from transformers, with and without PEFT, give FedRACE and FLShield evidence."""

import pytest
import torch

from fedsafe_plugins.defenses.baselines.flshield.validation import GAINS, measure
from fedsafe_plugins.models.borrowing import holding
from fedsafe_plugins.models.classifier.head import find_head
from fedsafe_plugins.models.classifier.representations import (
    REPRESENTATIONS,
    class_representations,
)

peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
TOKENS = torch.tensor([[3, 4, 5, 0], [6, 7, 0, 0], [8, 9, 3, 4]])
BATCH = {"input_ids": TOKENS, "attention_mask": (TOKENS > 0).long(), "labels": torch.arange(3)}


def classifier(kind, lora):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 10, "num_labels": 3}
    config = transformers.AutoConfig.for_model(
        kind, num_hidden_layers=1, num_attention_heads=2, pad_token_id=0, **sizes
    )
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    if not lora:
        return model, {key: x.clone() for key, x in model.state_dict().items()}
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=2)).eval()
    return model, {key: x.clone() for key, x in peft.get_peft_model_state_dict(model).items()}


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_the_head_turns_the_representations_into_the_models_logits(kind, lora):
    model, state = classifier(kind, lora)
    with holding(model, state):
        representations = class_representations(model, [BATCH])[REPRESENTATIONS]
    head = find_head(state, None)
    logits = representations @ state[head.weight].T + (state[head.bias] if head.bias else 0)
    torch.testing.assert_close(logits, model(**BATCH).logits)


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_flshield_measures_a_saved_adapter(kind):
    model, state = classifier(kind, lora=True)
    changed = {key: x + torch.randn_like(x) for key, x in state.items()}
    gains = measure(model, [BATCH], [state, state, changed], per_class=1)[GAINS]
    assert not gains[0].any()
    assert gains[1].all()
