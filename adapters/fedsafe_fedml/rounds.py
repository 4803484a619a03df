"""What every kind of FedML server does with the guard."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from fedsafe_plugins import (
    ClientUpdate,
    ConfigError,
    Guard,
    Host,
    Installation,
    NoUpdate,
    Outcome,
    State,
    report_guarded_round,
)


class Rounds:
    """Keeps the state that was sent to clients, which FedML itself overwrites as it goes."""

    def __init__(self, installation: Installation, guard: Guard, host: Host, holder: Any) -> None:
        """`holder` is the ClientTrainer or ServerAggregator that holds the global model."""
        installation.act_as_server(guard)
        guard.attach(host)
        self.guard = guard
        self.sent: State = holder.get_model_params()
        if not (
            isinstance(self.sent, Mapping)
            and all(isinstance(value, Tensor) for value in self.sent.values())
        ):
            raise ConfigError(
                f"{type(holder).__name__}.get_model_params must return torch tensors by name, "
                "as state_dict() does: one model for all clients."
            )
        if (start := guard.initial_state(self.sent)) is not self.sent:
            holder.set_model_params(OrderedDict(start))
        self.begin(start)

    def begin(self, state: State) -> None:
        """Note the state that goes out next, and what the defenses ask of clients with it."""
        self.sent = self.conform(state, copy=True)
        self.instructions = self.guard.instructions(self.sent)

    def judge(self, replies: Iterable[ClientUpdate | NoUpdate]) -> Outcome:
        """Run the guard on the replies to the state that was sent."""
        outcome = self.guard.run_round(self.sent, replies)
        report_guarded_round()
        return outcome

    def conform(self, state: State, copy: bool = False) -> OrderedDict[str, Tensor]:
        """`state` in the model's own order, dtypes and devices.

        FedML's mean turns integer buffers into floats, and it reads a plain dict as one model
        for each client.
        """
        if state.keys() != self.sent.keys():
            raise ConfigError(
                "The aggregator returned other keys than the model's. "
                "To be guarded, it must return one whole model for all clients."
            )
        return OrderedDict(
            (key, state[key].detach().to(like.device, like.dtype, copy=copy))
            for key, like in self.sent.items()
        )
