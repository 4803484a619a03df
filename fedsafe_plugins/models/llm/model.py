"""A causal language model with its tokenizer and prompt template, and its loss on responses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from fedsafe_hooks import ConfigError
from fedsafe_plugins.models.llm.examples import Example
from fedsafe_plugins.models.llm.templates import PLACEHOLDER, resolve_template


@dataclass(frozen=True)
class LanguageModel:
    """What is needed to turn examples into a loss. Make one with `load_model`."""

    network: Any
    tokenizer: Any
    template: str
    max_length: int = 512

    @property
    def device(self) -> torch.device:
        """Where the inputs go."""
        return torch.device(self.network.get_input_embeddings().weight.device)

    def tokenize(self, instruction: str, response: str = "") -> list[int]:
        """Return the tokens of the prompt, followed by those of `response`."""
        prompt = self.template.replace(PLACEHOLDER, instruction)
        # A space that ends the prompt belongs to the response's first token.
        text = prompt + response if response else prompt.rstrip(" ")
        start = self.tokenizer.bos_token
        has_start = bool(start) and text.startswith(start)
        return list(self.tokenizer(text, add_special_tokens=not has_start)["input_ids"])

    def token_losses(self, batch: Sequence[Example]) -> list[Tensor]:
        """Return, for each example, the cross-entropy of each response token and the end token."""
        rows, starts = zip(*map(self._encode, batch), strict=True)
        # Padding goes on the right, where a causal model never looks, so no mask is needed.
        tokens = pad_sequence(list(rows), batch_first=True).to(self.device)
        scored = torch.zeros_like(tokens, dtype=torch.bool)
        for index, (row, start) in enumerate(zip(rows, starts, strict=True)):
            scored[index, start : len(row)] = True
        scored = scored[:, 1:]

        # Logits over the vocabulary are a large share of time and memory: skip the unscored ones.
        with self.network.get_output_embeddings().register_forward_pre_hook(
            lambda _, inputs: (inputs[0][scored.to(inputs[0].device)][None],)
        ):
            logits = self.network(input_ids=tokens[:, :-1], use_cache=False).logits[0]
        targets = tokens[:, 1:][scored].to(logits.device)
        losses = cross_entropy(logits.float(), targets, reduction="none")
        return list(losses.split(scored.sum(1).tolist()))

    def loss(self, batch: Sequence[Example]) -> Tensor:
        """Return the mean loss over the batch's response tokens, as supervised fine-tuning does."""
        return torch.cat(self.token_losses(batch)).mean()

    def _encode(self, example: Example) -> tuple[Tensor, int]:
        """Return an example's tokens, and the index of the first that belongs to the response."""
        prompt = self.tokenize(example.instruction)
        tokens = self.tokenize(example.instruction, example.response)
        if self.tokenizer.eos_token_id is not None:
            tokens.append(self.tokenizer.eos_token_id)
        pairs = enumerate(zip(prompt, tokens, strict=False))
        start = next((index for index, (a, b) in pairs if a != b), len(prompt))
        # A long prompt loses its beginning, so that there is always a response to learn from.
        room = max(self.max_length // 2, self.max_length - (len(tokens) - start))
        cut = max(0, start - room)
        return torch.tensor(tokens[cut : cut + self.max_length]), max(1, start - cut)


def load_model(
    model: Any,
    *,
    tokenizer: Any = None,
    template: str = "auto",
    max_length: int = 512,
    device: str | None = None,
    dtype: str = "auto",
    quantize: str | None = None,
) -> LanguageModel:
    """Load a model by hub name or folder, or take a loaded one as it is.

    `tokenizer` is a name, a folder or an object, and by default the model's own. `device`
    defaults to a GPU if there is one, `dtype` to the checkpoint's. `quantize` is `4bit` or
    `8bit`, through bitsandbytes; `4bit` is NF4, and computes in bfloat16 unless `dtype` is set.
    A model that is loaded here is frozen and in evaluation mode.
    """
    try:
        import transformers
    except ImportError as error:
        raise ConfigError("Language models need: pip install 'fedsafe-plugins[llm]'") from error

    if not isinstance(model, torch.nn.Module):
        options: dict[str, Any] = {}
        if quantize:
            options["quantization_config"] = _quantization(quantize, dtype)
        model = load_network(transformers.AutoModelForCausalLM, model, device, dtype, **options)
    if not callable(tokenizer):
        tokenizer = from_pretrained(transformers.AutoTokenizer, tokenizer or model.name_or_path)
    return LanguageModel(model, tokenizer, resolve_template(template, tokenizer), max_length)


def _quantization(quantize: str, dtype: str) -> dict[str, Any]:
    config = {"quant_method": "bitsandbytes", f"load_in_{quantize}": True}
    if quantize == "4bit":
        # As OpenFedLLM's clients load it. The default, FP4, would round to other weights.
        config |= {
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": True,
            "bnb_4bit_compute_dtype": "bfloat16" if dtype == "auto" else dtype,
        }
    return config


def load_network(kind: Any, name: Any, device: str | None, dtype: str, **options: Any) -> Any:
    """Load frozen weights with one of transformers' `AutoModel` classes, never from a pickle."""
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cpu":  # the fused attention kernel's backward pass is slower there
        options["attn_implementation"] = "eager"
    precision = dtype if dtype == "auto" else getattr(torch, dtype)
    # torch_dtype is the spelling that old and new releases of transformers both take.
    network = from_pretrained(
        kind, name, torch_dtype=precision, device_map=device, use_safetensors=True, **options
    )
    return network.requires_grad_(False).eval()


def from_pretrained(kind: Any, name: Any, **options: Any) -> Any:
    """Call `kind.from_pretrained`, turning its failures into a message for the operator."""
    try:
        return kind.from_pretrained(str(name), **options)
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        raise ConfigError(
            f"Can't load {str(name)!r} with {kind.__name__}: {error}\n"
            "Give a hub name, or a folder written by save_pretrained."
        ) from error
