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

# What decides which client has which data, and what the server's own state means.
FIXED = (
    *("training_type", "federated_optimizer", "server_optimizer", "client_id_list"),
    *("client_num_in_total", "dataset", "partition_method", "partition_alpha", "random_seed"),
)


class Rounds:
    """Keeps the state that was sent to clients, which FedML itself overwrites as it goes."""

    def __init__(
        self, installation: Installation, guard: Guard, host: Host, holder: Any, loop: Any
    ) -> None:
        """`holder` is the ClientTrainer or ServerAggregator that holds the global model.

        `loop` has FedML's arguments and, under FedOpt, its server optimiser.
        """
        installation.act_as_server(guard)
        guard.attach(host)
        self.guard = guard
        self._loop = loop
        checkpoint = guard.resume_point({key: getattr(loop.args, key, None) for key in FIXED})
        self.resumed_after = checkpoint.rounds if checkpoint else 0
        if checkpoint:
            report_guarded_round()
        if checkpoint and checkpoint.server:
            state = {int(index): values for index, values in checkpoint.server.items()}
            loop.opt.load_state_dict({**loop.opt.state_dict(), "state": state})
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

    def commit(self, state: State) -> None:
        """Save the run after FedML's server step."""
        if self.guard.config.output_dir:
            optimiser = self._loop.opt.state_dict()["state"] if hasattr(self._loop, "opt") else {}
            self.guard.commit(self.conform(state), {str(i): x for i, x in optimiser.items()})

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
