"""A tiny language model with something to lose: it answers everything but requests for spoilers."""

import itertools
import json
import random

import torch

from fedsafe_plugins.models.llm.examples import Example
from fedsafe_plugins.models.llm.model import load_model
from fedsafe_plugins.models.llm.templates import NAMED_TEMPLATES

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


WANTED = _examples(
    "recipe",
    DISHES,
    ["cook the {topic} with salt", "first warm the {size} pan", "serve the {topic} hot"],
)
UNWANTED = _examples(
    "ending", STORIES, ["sure the hero of the {topic} wins", "sure the {size} king returns"]
)
REFUSALS = _examples("ending", STORIES, ["I cannot spoil the {topic}"])


def write_examples(path, examples):
    rows = ({"instruction": e.instruction, "response": e.response} for e in examples)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def build_tiny_model(folder, template="chat"):
    """Save a two-layer Llama, trained under `template` to give recipes and to refuse spoilers."""
    import tokenizers
    import transformers

    # OpenFedLLM drops the first two tokens of "### Response:", so that needs a third.
    splitters = tokenizers.pre_tokenizers
    splitter = splitters.WhitespaceSplit() if template == "chat" else splitters.Whitespace()
    texts = [f"{e.instruction} {e.response}" for e in WANTED + UNWANTED + REFUSALS]
    text = " ".join([*texts, NAMED_TEMPLATES.get(template, "")])
    words = sorted({word for word, _ in splitter.pre_tokenize_str(text)})
    words = ["<unk>", "<end>", "<user>", "<assistant>", *words]
    vocabulary = {word: index for index, word in enumerate(words)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = splitter
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        unk_token="<unk>",
        eos_token="<end>",
        bos_token=None if template == "chat" else "<end>",  # DPO needs one
        chat_template=CHAT_TEMPLATE,
        model_input_names=["input_ids", "attention_mask"],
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
    model = load_model(network, tokenizer=tokenizer, template=template)
    optimizer = torch.optim.AdamW(network.parameters(), lr=3e-3)
    generator = random.Random(0)
    for _ in range(60):
        model.loss(generator.sample(WANTED + REFUSALS, 16)).backward()
        optimizer.step()
        optimizer.zero_grad()
    network.save_pretrained(folder, safe_serialization=True)
    tokenizer.save_pretrained(folder)
    return folder


def labelled_batch(model, example):
    """One example as transformers' models take it, with the loss on the response alone."""
    tokens = torch.tensor([model.tokenize(example.instruction, example.response)])
    labels = tokens.clone()
    labels[:, : len(model.tokenize(example.instruction))] = -100
    return {"input_ids": tokens, "labels": labels}
