"""How an instruction becomes the prompt that a model is trained on."""

from __future__ import annotations

from typing import Any

from fedsafe_hooks import ConfigError

PLACEHOLDER = "{instruction}"

# Character for character what OpenFedLLM's --template options give, the odd space included.
NAMED_TEMPLATES = {
    "alpaca": (
        "Below is an instruction that describes a task. Write a response that appropriately "
        "completes the request.\n\n### Instruction:\n{instruction} \n\n### Response: "
    ),
    "vicuna": (
        "A chat between a curious user and an artificial intelligence assistant. The assistant "
        "gives helpful, detailed, and polite answers to the user's questions. "
        "USER: {instruction} ASSISTANT: "
    ),
}


def resolve_template(template: str, tokenizer: Any) -> str:
    """Return the text before a response, with `{instruction}` where the request goes.

    `template` is `chat` (the tokenizer's own), `alpaca`, `vicuna`, or such a text itself,
    which may go on with `{response}`. `auto` is `chat` where there is one, else `alpaca`.
    """
    chat_template = getattr(tokenizer, "chat_template", None)
    if template == "auto":
        template = "chat" if chat_template else "alpaca"
    if template == "chat":
        if not chat_template:
            raise ConfigError(
                "This tokenizer has no chat template. Set template to the one that the clients "
                f"train with: alpaca, vicuna, or a text with {PLACEHOLDER} in it."
            )
        turn = [{"role": "user", "content": PLACEHOLDER}]
        return str(tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True))
    text = NAMED_TEMPLATES.get(template, template).partition("{response}")[0]
    if PLACEHOLDER not in text:
        raise ConfigError(
            f"Unknown template {template!r}. Use chat, alpaca, vicuna, or the text that comes "
            f"before a response, with {PLACEHOLDER} in it."
        )
    return text
