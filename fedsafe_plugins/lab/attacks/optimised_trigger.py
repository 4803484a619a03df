"""A backdoor whose trigger adapts to the global model."""

import torch
from pydantic import Field
from torch import Tensor, nn

from fedsafe_hooks import ConfigError
from fedsafe_plugins.lab.attacks.adversary import Adversary
from fedsafe_plugins.lab.attacks.backdoors import TRIGGERED_EXAMPLES, Backdoor, patch_area
from fedsafe_plugins.lab.tasks import Examples, Task
from fedsafe_plugins.lab.training import descend
from fedsafe_plugins.models.losses import batch_loss

BATCH = 64


class OptimisedTrigger(Backdoor):
    """Each round, minimise L(w) + `foresight` x L(w') over the values of the trigger's patch.

    L is the loss of triggered inputs for the target class, w is the global model, and w' is a copy
    that is trained in between to unlearn the trigger. The patch stays within the range of the
    attackers' own inputs. The paper also weighs the second term by how alike w and w' are.

    Zhang et al., A3FL: Adversarially Adaptive Backdoor Attacks to Federated Learning, NeurIPS 2023.
    """

    steps: int = Field(default=5, ge=1, description="signed gradient steps in each round")
    step_size: float = Field(default=0.05, gt=0, description="as a share of the inputs' range")
    foresight: float = Field(default=0.5, ge=0, description="the weight of the second term")
    unlearning_rate: float = Field(default=0.01, gt=0, description="of the copy's SGD")

    def prepare(self, task: Task) -> None:
        self.check_target(task)
        if not task.train[0].is_floating_point():
            raise ConfigError("`a3fl` needs a gradient for each input value, so not `tokens`.")

    def begin_round(self, adversary: Adversary) -> None:
        inputs, labels = adversary.examples
        if not len(labels):
            return
        low, high = inputs.aminmax() if inputs.dim() == 4 else inputs.aminmax(dim=0)
        current, hardened = adversary.model(), adversary.model()
        unlearning = torch.optim.SGD(hardened.parameters(), self.unlearning_rate)
        values = self._values(adversary)
        for _ in range(self.steps):
            rows = torch.randperm(len(labels), generator=adversary.generator)[:BATCH]
            unlearning.zero_grad()
            descend(hardened, _loss(hardened, inputs[rows], values, labels[rows]), unlearning)
            batch = inputs[rows], values.requires_grad_(), torch.full((len(rows),), self.target)
            loss = _loss(current, *batch) + self.foresight * _loss(hardened, *batch)
            [gradient] = torch.autograd.grad(loss, values)
            moved = values.detach() - self.step_size * (high - low) * gradient.nan_to_num(0).sign()
            values = moved.clamp(low, high)
        adversary.memory["trigger"] = values

    def triggered(self, adversary: Adversary, test: bool) -> Examples:
        examples = adversary.task.test if test else adversary.examples
        inputs, labels = examples
        if not test:
            rows = torch.randperm(len(labels), generator=adversary.generator)[:TRIGGERED_EXAMPLES]
            inputs, labels = inputs[rows], labels[rows]
        return self._values(adversary).where(patch_area(inputs), inputs), labels

    def _values(self, adversary: Adversary) -> Tensor:
        return adversary.memory.get("trigger", torch.zeros_like(adversary.task.test[0][0])).clone()


def _loss(model: nn.Module, inputs: Tensor, values: Tensor, labels: Tensor) -> Tensor:
    return batch_loss(model, (values.where(patch_area(inputs), inputs), labels))[0]
