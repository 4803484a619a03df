import pytest
import torch

from fedsafe_plugins import ConfigError
from fedsafe_plugins.models.llm.lora import (
    LoraModule,
    layer_of,
    lora_modules,
    plain_key,
    plain_keys,
)


@pytest.mark.parametrize(
    ("key", "plain"),
    [
        ("q.lora_B.weight", "q.lora_B.weight"),
        ("base_model.model.q.lora_B.default.weight", "q.lora_B.weight"),
        ("module._orig_mod.base_model.model.q.lora_A.site1.weight", "q.lora_A.weight"),
        ("h.0._checkpoint_wrapped_module.q.lora_B.default.bias", "h.0.q.lora_B.bias"),
        ("wte.lora_embedding_B.default", "wte.lora_embedding_B"),
        ("q.lora_magnitude_vector.default.weight", "q.lora_magnitude_vector"),
        ("base_model.model.lm_head.modules_to_save.default.weight", "lm_head.weight"),
        ("model.submodule.weight", "model.submodule.weight"),
    ],
)
def test_plain_key(key, plain):
    assert plain_key(key) == plain


def test_layer_of():
    assert layer_of("model.layers.10.mlp.experts.3.up_proj.lora_B.weight") == 10
    assert layer_of("transformer.h.0.attn.c_attn.lora_B.weight") == 0
    assert layer_of("fc1.lora_B.7.weight") is None


def test_lora_modules_pairs_the_factors():
    a, b = "q.lora_A.x.weight", "q.lora_B.x.weight"
    state = {a: torch.zeros(2, 5), b: torch.zeros(3, 2), "head.weight": torch.zeros(1)}
    assert lora_modules(state) == [LoraModule("q", a, b, 2)]


def test_no_adapter_and_two_adapters_are_refused():
    with pytest.raises(ConfigError, match="no LoRA tensors"):
        lora_modules({"weight": torch.zeros(1)})
    with pytest.raises(ConfigError, match="two LoRA adapters"):
        plain_keys(["q.lora_B.one.weight", "q.lora_B.two.weight"])
