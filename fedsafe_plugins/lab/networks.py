"""The lab's own models. They are small, so that a federation trains in seconds."""

from collections.abc import Callable
from math import prod

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedsafe_hooks import ConfigError
from fedsafe_plugins.defenses.fedrace.hstat import HStatNet
from fedsafe_plugins.lab.tasks import PADDING, VOCABULARY

Shape = tuple[int, ...]


def hstat(shape: Shape, classes: int, width: int) -> nn.Module:
    """FedRACE's HStat-Net, on ready features."""
    return HStatNet(None, classes, features=prod(shape), dim=width)


def mlp(shape: Shape, classes: int, width: int) -> nn.Module:
    """One hidden layer."""
    return nn.Sequential(
        nn.Flatten(), nn.Linear(prod(shape), width), nn.ReLU(), nn.Linear(width, classes)
    )


def binary_mlp(shape: Shape, classes: int, width: int) -> nn.Module:
    """The same, with a single logit for two classes."""
    if classes != 2:
        raise ConfigError(f"`model: binary-mlp` needs 2 classes, not {classes}. Use `mlp`.")
    return mlp(shape, 1, width)


def logistic(shape: Shape, classes: int, width: int) -> nn.Module:
    """Holds the coefficients of scikit-learn's `LogisticRegression`, which start at 0."""
    linear = nn.Linear(prod(shape), 1 if classes == 2 else classes)
    for parameter in linear.parameters():
        nn.init.zeros_(parameter)
    return nn.Sequential(nn.Flatten(), linear)


def cnn(shape: Shape, classes: int, width: int) -> nn.Module:
    """Two convolutions with BatchNorm."""
    return nn.Sequential(
        *(*_normalised(_channels(shape), 8), nn.ReLU(), nn.MaxPool2d(2)),
        *(*_normalised(8, 16), nn.ReLU(), nn.AdaptiveMaxPool2d(2)),
        *mlp((64,), classes, width).children(),
    )


def plain_cnn(shape: Shape, classes: int, width: int) -> nn.Module:
    """Two strided convolutions, with no normalisation."""
    return nn.Sequential(
        *(nn.Conv2d(_channels(shape), 8, 4, stride=2, padding=1), nn.ReLU()),
        *(nn.Conv2d(8, 16, 4, stride=2, padding=1), nn.ReLU()),
        *mlp((16, shape[1] // 4, shape[2] // 4), classes, width).children(),
    )


def resnet(shape: Shape, classes: int, width: int) -> nn.Module:
    """Two residual blocks with BatchNorm, and global average pooling."""
    stem = nn.Conv2d(_channels(shape), width // 2, 4, stride=4, bias=False)
    return nn.Sequential(
        *(stem, nn.BatchNorm2d(width // 2), nn.ReLU()),
        *(_Residual(width // 2, width // 2), _Residual(width // 2, width, stride=2)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes)),
    )


class Transformer(nn.Module):
    """One encoder layer with two heads over word ids, and mean pooling."""

    def __init__(self, shape: Shape, classes: int, width: int) -> None:
        super().__init__()
        if width % 2:
            raise ConfigError("`model: transformer` has two heads. Give it an even `width`.")
        self.words = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Embedding(shape[0], width)
        for embedding in (self.words, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.attention_output = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)
        )
        self.classifier = nn.Linear(width, classes)

    def forward(self, ids: Tensor) -> Tensor:
        present = ids != PADDING
        hidden = self.words(ids) + self.positions.weight
        heads = self.query_key_value(self.attention_norm(hidden)).unflatten(2, (3, 2, -1))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(
            query, key, value, present[:, None, None]
        )
        hidden = hidden + self.attention_output(attended.transpose(1, 2).flatten(2))
        hidden = hidden + self.feed_forward(hidden)
        pooled = torch.einsum("btw,bt->bw", hidden, present / present.sum(dim=1, keepdim=True))
        return self.classifier(pooled)


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *_normalised(inputs, outputs, stride), nn.ReLU(), *_normalised(outputs, outputs)
        )
        self.shortcut = nn.Identity() if stride == 1 else nn.Conv2d(inputs, outputs, 1, stride)

    def forward(self, inputs: Tensor) -> Tensor:
        return (self.branch(inputs) + self.shortcut(inputs)).relu()


def _normalised(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride, padding=1), nn.BatchNorm2d(outputs)]


def _channels(shape: Shape) -> int:
    if len(shape) != 3:
        raise ConfigError(
            "A convolutional model trains on pixels. Give it images and no `encoder`."
        )
    return shape[0]


NETWORKS: dict[str, Callable[[Shape, int, int], nn.Module]] = {
    "hstat": hstat,
    "mlp": mlp,
    "binary-mlp": binary_mlp,
    "logistic": logistic,
    "cnn": cnn,
    "plain-cnn": plain_cnn,
    "resnet": resnet,
    "transformer": Transformer,
}
