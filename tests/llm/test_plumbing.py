import pytest
import torch

from fedsafe_plugins import ConfigError
from fedsafe_plugins.models.llm.examples import Example
from fedsafe_plugins.models.llm.model import load_model
from fedsafe_plugins.models.llm.templates import NAMED_TEMPLATES, resolve_template
from fedsafe_plugins.models.llm.training import (
    LocalTraining,
    adapter_state,
    add_lora,
    train_locally,
)

peft = pytest.importorskip("peft")


def test_the_loss_is_that_of_transformers_with_the_prompt_masked(tiny_model, wanted):
    model = load_model(tiny_model)
    batch = [*wanted[:3], Example("tell", "salt")]
    for example, losses in zip(batch, model.token_losses(batch), strict=True):
        prompt = f"<user> {example.instruction} <assistant>"
        tokens = model.tokenizer(
            f"{prompt} {example.response} <end>", return_tensors="pt"
        ).input_ids
        labels = tokens.clone()
        labels[0, : len(prompt.split())] = -100
        assert len(losses) == len(example.response.split()) + 1
        torch.testing.assert_close(losses.mean(), model.network(tokens, labels=labels).loss)


@pytest.mark.parametrize(("asked", "answered", "scored"), [(50, 2, 3), (2, 50, 12), (50, 50, 8)])
def test_a_long_example_keeps_a_response(tiny_model, asked, answered, scored):
    model = load_model(tiny_model, max_length=16)
    [losses] = model.token_losses([Example("tell " * asked, "salt " * answered)])
    assert len(losses) == scored


def test_templates(tiny_model):
    tokenizer = load_model(tiny_model).tokenizer
    assert resolve_template("auto", tokenizer) == "<user> {instruction} <assistant> "
    assert resolve_template("Q: {instruction} A: {response}", tokenizer) == "Q: {instruction} A: "
    with pytest.raises(ConfigError, match="Unknown template 'alpacca'"):
        resolve_template("alpacca", tokenizer)
    tokenizer.chat_template = None
    assert resolve_template("auto", tokenizer) == NAMED_TEMPLATES["alpaca"]
    with pytest.raises(ConfigError, match="no chat template"):
        resolve_template("chat", tokenizer)


def test_a_folder_without_a_model_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="Can't load"):
        load_model(tmp_path)


@pytest.mark.parametrize(("dtype", "compute"), [("auto", "bfloat16"), ("float16", "float16")])
def test_4bit_is_what_openfedllms_clients_load(dtype, compute, tiny_model, monkeypatch):
    import transformers

    plain, asked = load_model(tiny_model).network, {}
    monkeypatch.setattr(
        transformers.AutoModelForCausalLM,
        "from_pretrained",
        lambda name, **options: asked.update(options) or plain,
    )
    load_model(tiny_model, quantize="4bit", dtype=dtype)
    config = transformers.BitsAndBytesConfig.from_dict(asked["quantization_config"])
    assert config.quantization_method() == "nf4"
    assert config.bnb_4bit_use_double_quant
    assert config.bnb_4bit_compute_dtype is getattr(torch, compute)


def test_local_training_learns_repeats_and_reports_each_step(tiny_model, unwanted):
    randomness = torch.get_rng_state()
    model = add_lora(load_model(tiny_model), peft.LoraConfig(), seed=1)
    start, before, steps = adapter_state(model), model.loss(unwanted[:16]), []
    training = LocalTraining(steps=3, learning_rate=1e-2)
    first = train_locally(model, start, unwanted, training, seed=0, on_step=steps.append)
    assert steps == [1, 2, 3]
    assert model.loss(unwanted[:16]) < before
    second = train_locally(model, start, unwanted, training, seed=0)
    torch.testing.assert_close(second, first, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), randomness)
