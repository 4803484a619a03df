"""An attack that knows the defense."""

from pydantic import Field
from torch import Tensor

from fedsafe_hooks import ConfigError
from fedsafe_plugins.lab.attacks.adversary import Adversary
from fedsafe_plugins.lab.attacks.base import Wrapper


class Adaptive(Wrapper):
    """Send h + gamma x (a - h), with the gamma that moves the guarded model furthest along a - h.

    h is an attacker's honest change, and a is what `attack` would send. Each round, gamma is
    bisected on a logarithmic scale against a copy of the guard, which has the guard's history and
    seed and sees the honest replies. No real attacker knows more. A gamma that gets more attackers
    flagged than honesty would is never sent.

    After Fang et al., Local Model Poisoning Attacks to Byzantine-Robust Federated Learning, USENIX
    Security 2020, whose search is for one rule at a time.
    """

    honest_evidence: bool = Field(default=True, description="compute evidence on clean data")
    weakest: float = Field(default=1 / 16, gt=0, description="the lower end of the search")
    strongest: float = Field(default=16, gt=0, description="the upper end of the search")
    tries: int = Field(default=4, ge=1, description="bisections in each round")

    def model_post_init(self, _: object) -> None:
        super().model_post_init(_)
        if self.weakest >= self.strongest or self.boost != 1 or self.noise:
            raise ConfigError(
                "`adaptive` needs `weakest` below `strongest`. It chooses its own strength, so "
                "`boost` and `noise` go inside its `attack`."
            )

    def craft(self, changes: Tensor, adversary: Adversary) -> Tensor:
        honest = adversary.honest_changes
        push = super().craft(changes, adversary) - honest
        aim, plain = push.mean(dim=0), adversary.try_out(honest)
        best, furthest = 0.0, plain.step @ aim
        low, high = self.weakest, self.strongest
        for _ in range(self.tries):
            gamma = (low * high) ** 0.5
            trial = adversary.try_out(honest + gamma * push)
            if trial.flagged <= plain.flagged and trial.step @ aim > furthest:
                best, furthest, low = gamma, trial.step @ aim, gamma
            else:
                high = gamma
        return honest + best * push
