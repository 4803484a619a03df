"""Reading a LoRA adapter's state dict, however PEFT spelled its keys. Needs no PEFT."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from fedsafe_hooks import ConfigError, State

T = TypeVar("T")

# What torch.compile, DDP, FSDP, activation checkpointing and PeftModel add to a module's path.
_WRAPPERS = re.compile(
    r"^(?:module\.|_orig_mod\.|base_model\.model\.)+"
    r"|(?<![^.])(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
# A live model's keys hold the adapter's name, and saved ones don't.
_ADAPTER_NAMES = (
    (re.compile(r"\b(lora_[AB])\.[^.]+\.(weight|bias)$"), r"\1.\2"),
    (re.compile(r"\b(lora_embedding_[AB]|lora_magnitude_vector)\..+$"), r"\1"),
    (re.compile(r"\.modules_to_save\.[^.]+\."), "."),
)
_FACTOR = re.compile(r"(?:(.*)\.)?lora_(?:([AB])\.weight|embedding_([AB]))")
_LAYER = re.compile(r"(?<![^.])\d+(?![^.])")


@dataclass(frozen=True)
class LoraModule:
    """One adapted module, whose weight changes by a multiple of B @ A."""

    name: str
    """Its path in the base model, such as `model.layers.0.self_attn.q_proj`."""
    a: str
    b: str
    """The keys of its two factors, as the state spells them."""
    rank: int


def plain_key(key: str) -> str:
    """One spelling for a tensor: no wrapper's prefix and no adapter name.

    >>> plain_key("base_model.model.q.lora_B.site1.weight")
    'q.lora_B.weight'
    """
    key = _WRAPPERS.sub("", key)
    for pattern, replacement in _ADAPTER_NAMES:
        key = pattern.sub(replacement, key)
    return key


def plain_keys(keys: Iterable[str]) -> dict[str, str]:
    """Map each key's plain spelling to the given one. The keys must be those of one adapter."""
    spellings: dict[str, str] = {}
    for key in keys:
        if (other := spellings.setdefault(plain_key(key), key)) != key:
            raise ConfigError(
                f"{other!r} and {key!r} belong to two LoRA adapters. Share one adapter, "
                "as peft.get_peft_model_state_dict gives it."
            )
    return spellings


def by_plain_key(state: Mapping[str, T]) -> dict[str, T]:
    """The same values, under their plain keys."""
    return {plain: state[key] for plain, key in plain_keys(state).items()}


def factor_of(key: str) -> str | None:
    """`A` or `B` if the key names a LoRA factor."""
    match = _FACTOR.fullmatch(plain_key(key))
    return match[2] or match[3] if match else None


def layer_of(key: str) -> int | None:
    """The number of the transformer layer that holds a tensor; None for embeddings and heads."""
    match = _LAYER.search(plain_key(key))
    return int(match[0]) if match else None


def lora_modules(state: State) -> list[LoraModule]:
    """The adapted modules, in the state's order. A state with none is a wrong set-up."""
    factors: dict[str, dict[str, str]] = {}
    for plain, key in plain_keys(state).items():
        if match := _FACTOR.fullmatch(plain):
            factors.setdefault(match[1] or "", {})[match[2] or match[3]] = key
    modules = [
        LoraModule(name, keys["A"], keys["B"], state[keys["A"]].shape[0])
        for name, keys in factors.items()
        if len(keys) == 2
    ]
    if not modules:
        raise no_lora(state)
    return modules


def is_untrained(state: State) -> bool:
    """Whether the factors that PEFT initialises to zero are all still zero."""
    zeroed = ("lora_B.weight", "lora_embedding_A")
    return not any(tensor.any() for key, tensor in state.items() if plain_key(key).endswith(zeroed))


def no_lora(state: State) -> ConfigError:
    """The refusal of a state in which a LoRA defense finds nothing to inspect."""
    return ConfigError(
        f"The state has no LoRA tensors (lora_A, lora_B): its keys begin {list(state)[:3]}. "
        "Share a PEFT adapter's state dict with its names, or list another defense."
    )
