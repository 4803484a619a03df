"""The session of any kind of FedML server."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from fedsafe_plugins import (
    Guard,
    Host,
    Installation,
    Session,
    State,
    Toolkit,
    Values,
    copy_values,
)

# What decides which client has which data, and what the server's own state means.
FIXED = (
    *("training_type", "federated_optimizer", "server_optimizer", "client_id_list"),
    *("client_num_in_total", "dataset", "partition_method", "partition_alpha", "random_seed"),
)
ONE_MODEL = "must return torch tensors by name, as state_dict() does: one model for all clients."


def start_session(
    installation: Installation, guard: Guard, host: Host, holder: Any, loop: Any
) -> tuple[Session, State]:
    """The session, and the model to start from.

    `holder` is the ClientTrainer or ServerAggregator that holds the global model. `loop` has
    FedML's arguments and, under FedOpt, its server optimiser.
    """

    def get_optimizer() -> Values:
        state = loop.opt.state_dict()["state"] if hasattr(loop, "opt") else {}
        return {str(index): values for index, values in state.items()}

    def set_optimizer(saved: Values) -> None:
        if hasattr(loop, "opt"):
            state = {int(index): values for index, values in saved.items()}
            loop.opt.load_state_dict({**loop.opt.state_dict(), "state": state})

    toolkit = Toolkit(lambda x: holder.set_model_params(snapshot(x)), get_optimizer, set_optimizer)
    session = Session(guard, host, toolkit, {key: getattr(loop.args, key, None) for key in FIXED})
    installation.act_as_server(session)
    state = holder.get_model_params()
    if not isinstance(state, Mapping):
        session.describe(problems=(f"{type(holder).__name__}.get_model_params {ONE_MODEL}",))
    return session, snapshot(state if session.host.problems else session.start(state) or state)


def snapshot(state: State) -> State:
    """A copy, since FedML overwrites its states. It reads a plain dict as one model per client."""
    return OrderedDict(copy_values(dict(state))) if isinstance(state, Mapping) else state
