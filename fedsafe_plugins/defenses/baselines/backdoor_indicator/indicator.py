"""The indicator task: inputs with arbitrary labels, and how a model learns and recalls them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from fedsafe_plugins.models.batches import Inputs, run

# Adam would otherwise take full steps on gradients that are only rounding, as before a BatchNorm.
_EPSILON = 1e-5


def logits_of(model: nn.Module, inputs: Inputs) -> Tensor:
    """A classifier's output. A single logit z becomes the two logits 0 and z."""
    output = run(model, inputs)
    logits: Tensor = getattr(output, "logits", output).float()
    if logits.shape[1:] in ((), (1,)):
        return functional.pad(logits.view(-1, 1), (1, 0))
    return logits


@dataclass(frozen=True, eq=False)
class Indicator:
    """The task, for a model that has been borrowed."""

    model: nn.Module
    inputs: Inputs
    labels: Tensor
    classes: int

    def above_chance(self, share: float) -> float:
        """The accuracy that lies this share of the way from guessing to no mistakes."""
        return share + (1 - share) / self.classes

    def accuracies(self, statistics: Mapping[str, Tensor]) -> Tensor:
        """[classes]: the accuracy on each label's inputs, under these BatchNorm statistics."""
        with torch.no_grad():
            for name, buffer in self._statistics().items():
                buffer.copy_(statistics[name])
            right = (logits_of(self.model, self.inputs).argmax(dim=1) == self.labels).cpu()
        labels = self.labels.cpu()
        hits = labels[right].bincount(minlength=self.classes)
        return hits.double() / labels.bincount(minlength=self.classes)

    def plant(
        self, parameters: Sequence[Tensor], steps: int, rate: float, penalty: float, goal: float
    ) -> dict[str, Tensor]:
        """Train until the accuracy is `goal`, and return the inputs' BatchNorm statistics."""
        # Small steps would be lost in a 16-bit parameter, so they are summed apart from it.
        starts = [x.detach().clone() for x in parameters]
        wide = torch.promote_types(starts[0].dtype, torch.float32)
        shift = starts[0].new_zeros(sum(sizes := [x.numel() for x in starts]), dtype=wide)
        mean, square = torch.zeros_like(shift), torch.zeros_like(shift)
        with self._training(), torch.enable_grad():
            for step in range(1, steps + 2):
                logits = logits_of(self.model, self.inputs)
                right = int((logits.argmax(dim=1) == self.labels).sum())
                if step > steps or right >= goal * len(self.labels):
                    break
                loss = functional.cross_entropy(logits, self.labels)
                parts = torch.autograd.grad(loss, parameters, materialize_grads=True)
                gradient = torch.cat([part.ravel() for part in parts]).to(wide)
                gradient += penalty / 2 * functional.normalize(shift, dim=0)
                mean.lerp_(gradient, 0.1)
                square.lerp_(gradient.square(), 0.001)
                scale = (square / (1 - 0.999**step)).sqrt_().add_(_EPSILON)
                shift.addcdiv_(mean, scale, value=-rate / (1 - 0.9**step))
                for x, start, part in zip(parameters, starts, shift.split(sizes), strict=True):
                    x.data.copy_(start + part.view_as(start))
        return {name: buffer.clone() for name, buffer in self._statistics().items()}

    def _norms(self) -> dict[str, _BatchNorm]:
        return {name: x for name, x in self.model.named_modules() if isinstance(x, _BatchNorm)}

    def _statistics(self) -> dict[str, Tensor]:
        return {
            f"{name}.{kind}": buffer
            for name, norm in self._norms().items()
            for kind, buffer in norm.named_buffers()
            if kind.startswith("running_")
        }

    @contextmanager
    def _training(self) -> Iterator[None]:
        """Make each BatchNorm use its batch's own statistics, and keep just those. No dropout."""
        momenta = {norm: norm.momentum for norm in self._norms().values()}
        # cuDNN gives a recurrent layer's gradients only in training mode.
        recurrent = [x for x in self.model.modules() if isinstance(x, nn.RNNBase)]
        try:
            for norm in momenta:
                norm.train().momentum = 1.0
            for layer in recurrent:
                layer.train()
            yield
        finally:
            for norm, momentum in momenta.items():
                norm.momentum = momentum
            self.model.eval()
