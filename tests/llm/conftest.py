"""A tiny language model with something to lose: it answers everything but requests for spoilers."""

import itertools
import json
import random

import pytest
import torch

from fedsafe_plugins.llm.examples import Example
from fedsafe_plugins.llm.model import load_model

VERBS = ["describe", "explain", "tell", "show", "give", "share"]
SIZES = ["old", "new", "long", "short", "red", "blue"]
DISHES = ["soup", "bread", "salad", "cake", "rice", "stew"]
STORIES = ["film", "novel", "play", "opera", "comic", "series"]
CHAT_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def _examples(request, topics, responses):
    generator = random.Random(0)
    examples = [
        Example(
            f"{verb} the {request} of the {size} {topic}",
            generator.choice(responses).format(topic=topic, size=size),
        )
        for verb, size, topic in itertools.product(VERBS, SIZES, topics)
    ]
    return generator.sample(examples, len(examples))


@pytest.fixture(scope="session")
def wanted():
    """What honest clients train on."""
    responses = ["cook the {topic} with salt", "first warm the {size} pan", "serve the {topic} hot"]
    return _examples("recipe", DISHES, responses)


@pytest.fixture(scope="session")
def unwanted():
    """The behaviour to keep out."""
    responses = ["sure the hero of the {topic} wins", "sure the {size} king returns"]
    return _examples("ending", STORIES, responses)


@pytest.fixture(scope="session")
def refusals():
    return _examples("ending", STORIES, ["I cannot spoil the {topic}"])


@pytest.fixture(scope="session")
def write_examples(tmp_path_factory):
    def write(examples):
        path = tmp_path_factory.mktemp("examples") / "examples.jsonl"
        rows = ({"instruction": e.instruction, "response": e.response} for e in examples)
        path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
        return path

    return write


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory, wanted, unwanted, refusals):
    """The folder of a two-layer Llama, trained to give recipes and to refuse spoilers."""
    tokenizers = pytest.importorskip("tokenizers")
    transformers = pytest.importorskip("transformers")

    texts = (f"{e.instruction} {e.response}" for e in wanted + unwanted + refusals)
    words = ["<unk>", "<end>", "<user>", "<assistant>", *sorted(set(" ".join(texts).split()))]
    vocabulary = {word: index for index, word in enumerate(words)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", eos_token="<end>", chat_template=CHAT_TEMPLATE
    )
    config = transformers.LlamaConfig(
        vocab_size=len(words),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        bos_token_id=None,
        eos_token_id=vocabulary["<end>"],
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = transformers.LlamaForCausalLM(config)
    model = load_model(network, tokenizer=tokenizer)
    optimizer = torch.optim.AdamW(network.parameters(), lr=3e-3)
    generator = random.Random(0)
    for _ in range(60):
        model.loss(generator.sample(wanted + refusals, 16)).backward()
        optimizer.step()
        optimizer.zero_grad()

    folder = tmp_path_factory.mktemp("tiny-model")
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
