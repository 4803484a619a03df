"""Training and running one model, as a simulated client does."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fedsafe_hooks import ConfigError
from fedsafe_plugins.defenses.fedrace.hstat import HStatNet
from fedsafe_plugins.defenses.fedrace.training import train_two_step
from fedsafe_plugins.lab.tasks import Examples
from fedsafe_plugins.models.losses import batch_loss

# Evidence, validation and tests read the data in batches of this size.
READING_BATCH = 1024

Step = Callable[[nn.Module, Tensor, torch.optim.Optimizer], None]
"""Takes the model, a batch's loss and the optimizer, and makes one step."""


@dataclass(frozen=True)
class Recipe:
    """How one client trains in one round. `optimizer` may also be scikit-learn's `lbfgs`."""

    optimizer: str
    learning_rate: float
    epochs: int
    batch_size: int
    balanced: bool


def descend(model: nn.Module, loss: Tensor, optimizer: torch.optim.Optimizer) -> None:
    """An honest step."""
    loss.backward()
    optimizer.step()


def fit(
    model: nn.Module,
    examples: Examples,
    recipe: Recipe,
    generator: torch.Generator,
    step: Step | None = None,
) -> None:
    """Train a model in place."""
    inputs, labels = examples
    if step and (isinstance(model, HStatNet) or recipe.optimizer == "lbfgs"):
        raise ConfigError(
            "This attack changes each training step, and `hstat` and `logistic` train in a way of "
            "their own. Use it with another model."
        )
    if recipe.balanced:
        odds = 1 / labels.bincount()[labels]
        drawn = torch.multinomial(odds, len(labels), replacement=True, generator=generator)
        inputs, labels = inputs[drawn], labels[drawn]
    model.train().zero_grad()
    if recipe.optimizer == "lbfgs":
        _fit_logistic(model, inputs, labels, recipe.epochs)
    elif isinstance(model, HStatNet):
        train_two_step(
            model,
            [(inputs, labels)],
            epochs=recipe.epochs,
            batch_size=recipe.batch_size,
            learning_rate=recipe.learning_rate,
            generator=generator,
        )
    else:
        optimizer = _optimizer(model, recipe)
        batches = -(-len(labels) // recipe.batch_size)
        normalises = any(isinstance(module, nn.BatchNorm1d) for module in model.modules())
        with seeded(generator.initial_seed()):  # for dropout
            for _ in range(recipe.epochs):
                for rows in torch.randperm(len(labels), generator=generator).tensor_split(batches):
                    if normalises and len(rows) == 1:  # BatchNorm can't train on one value.
                        continue
                    loss, _ = batch_loss(model, (inputs[rows], labels[rows]))
                    (step or descend)(model, loss, optimizer)
                    optimizer.zero_grad()


@torch.no_grad()
def outputs_of(model: nn.Module, inputs: Tensor) -> Tensor:
    """[examples, outputs]: a model's logits, or its predicted values."""
    outputs = map(model.eval(), inputs.split(READING_BATCH))
    joined = torch.cat([getattr(output, "logits", output) for output in outputs])
    return joined[:, None] if joined.dim() == 1 else joined


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's global randomness for a while."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def _optimizer(model: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if recipe.optimizer == "adam":
        return torch.optim.Adam(trained, recipe.learning_rate, fused=torch.__version__ >= "2.4")
    if recipe.optimizer == "momentum":
        return torch.optim.SGD(trained, recipe.learning_rate, momentum=0.9, weight_decay=5e-4)
    return torch.optim.SGD(trained, recipe.learning_rate)


def _fit_logistic(model: nn.Module, inputs: Tensor, labels: Tensor, iterations: int) -> None:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    weight, bias = (parameter.detach().numpy() for parameter in model.parameters())
    # scikit-learn learns the classes from the labels, so each gets an example with no weight.
    classes = max(2, len(bias))
    features = np.concatenate([np.zeros((classes, weight.shape[1])), inputs.flatten(1).numpy()])
    weights = np.arange(len(features)) >= classes
    regression = LogisticRegression(max_iter=iterations, warm_start=True)
    regression.coef_, regression.intercept_ = weight.astype(float), bias.astype(float)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # A round is only a few iterations.
        regression.fit(features, [*range(classes), *labels.tolist()], sample_weight=weights)
    weight[:], bias[:] = regression.coef_, regression.intercept_
