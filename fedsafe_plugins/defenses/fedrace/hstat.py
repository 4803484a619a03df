"""HStat-Net: a frozen extractor, a statistical net and a task net (FedRACE, section 3)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fedsafe_hooks import ConfigError


class HStatNet(nn.Module):
    """y = task(statistical(extractor(x))), Eq. 3.

    `extractor` is a torch module that gives `features` values an example, the name or folder of
    a Hugging Face model, or None for inputs that are features already. It is frozen, stays in
    eval mode, and is no part of `state_dict()` or `parameters()`: only the two nets travel.
    """

    extractor: nn.Module

    def __init__(
        self,
        extractor: nn.Module | str | None,
        classes: int,
        *,
        features: int | None = None,
        dim: int = 256,
    ) -> None:
        super().__init__()
        if isinstance(extractor, str):
            extractor = HubExtractor(extractor)
            features = extractor.features
        if features is None:
            raise ConfigError("Give HStatNet `features`, the width of the extractor's output.")
        frozen = nn.Identity() if extractor is None else extractor.eval().requires_grad_(False)
        # Set past nn.Module's bookkeeping, which would put it into the state.
        object.__setattr__(self, "extractor", frozen)
        self.statistical = nn.Linear(features, dim)
        self.task = nn.Linear(dim, classes)

    def extract(self, *inputs: Tensor, **named: Tensor) -> Tensor:
        """The frozen features z."""
        with torch.no_grad():
            features: Tensor = self.extractor(*inputs, **named)
        return features.flatten(1).to(self.statistical.weight.dtype)

    def forward(self, *inputs: Tensor, **named: Tensor) -> Tensor:
        logits: Tensor = self.task(self.statistical(self.extract(*inputs, **named)))
        return logits

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        # `.to()` and its kin come through here, and must move the extractor as well.
        self.extractor._apply(fn)
        return super()._apply(fn, *args, **kwargs)  # type: ignore[no-untyped-call]


class HubExtractor(nn.Module):
    """A Hugging Face encoder as one vector an example. It takes its processor's output."""

    def __init__(self, name: str) -> None:
        super().__init__()
        try:
            from transformers import AutoModel

            model = AutoModel.from_pretrained(name)
        except ImportError as error:
            raise ConfigError(f"Loading {name!r} needs the `llm` extra: {error}") from error
        except (OSError, ValueError) as error:
            raise ConfigError(f"Can't load the extractor {name!r}: {error}") from error
        # Of CLIP and its kin, the paper uses the image tower without its projection.
        self.model = getattr(model, "vision_model", model)
        config = self.model.config
        self.features: int = getattr(config, "hidden_size", None) or config.hidden_sizes[-1]

    def forward(self, *inputs: Tensor, **named: Tensor) -> Tensor:
        output = self.model(*inputs, **named)
        tokens: Tensor = output.last_hidden_state
        # Text poolers are trained for another task, and ViT checkpoints often lack theirs.
        if tokens.dim() == 3 and self.model.main_input_name == "input_ids":
            mask = named.get("attention_mask", torch.ones_like(tokens[..., 0]))[..., None]
            return (tokens * mask).sum(dim=1) / mask.sum(dim=1)
        pooled: Tensor = (
            tokens[:, 0] if self.model.config.model_type == "vit" else output.pooler_output
        )
        return pooled
