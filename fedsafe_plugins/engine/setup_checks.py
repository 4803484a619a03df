"""Wrong setups that show only in the replies. No single client can fake one."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedsafe_hooks import ClientUpdate, ConfigError, Layout, NoUpdate, State
from fedsafe_plugins.engine.limit import model_length
from fedsafe_plugins.engine.well_formed import is_dense

# Training doesn't take three quarters of a model's length away in one round, on every client.
SHRUNK = 0.25
# In a toy model it can.
FEWEST_VALUES = 16


def refuse_masked(layout: Layout, replies: Sequence[ClientUpdate | NoUpdate]) -> None:
    """Refuse integers in place of the model's floats, as under secure aggregation."""
    states = [reply.state for reply in replies if isinstance(reply, ClientUpdate)]
    if len(states) > 1 and all(
        isinstance(state, Mapping)
        and state.keys() == layout.global_state.keys()
        and all(is_dense(tensor) and not tensor.is_floating_point() for tensor in state.values())
        for state in states
    ):
        raise ConfigError(
            "Every reply holds integers in place of the model's floats, as under secure "
            "aggregation, where single updates are hidden. Send plain updates to be judged."
        )


def refuse_differences(layout: Layout, updates: Sequence[ClientUpdate]) -> None:
    """Refuse replies that lie near zero and not near the model, and so are no weights."""
    if len(updates) < 2 or layout.size < FEWEST_VALUES:
        return
    bound = SHRUNK * model_length(layout)
    short = sum(model_length(Layout(update.state, layout.keys)) < bound for update in updates)
    if 2 * short > len(updates):
        raise ConfigError(
            "Most replies are far shorter than the model, so clients seem to send gradients or "
            "differences, not weights. Set clients_send to gradients or differences, or to "
            "weights if they do send those."
        )


def refuse_shared_memory(global_state: State, replies: Sequence[ClientUpdate | NoUpdate]) -> None:
    """Refuse replies that are all views of one live model, which holds only its last training."""
    states = [reply.state for reply in replies if isinstance(reply, ClientUpdate)]
    if len(states) < 2 or not all(isinstance(x, Mapping) for x in (global_state, *states)):
        return
    keys = (key for key, old in global_state.items() if is_dense(old) and old.numel())
    shared = (_is_one_view([state.get(key) for state in states]) for key in keys)
    if not (next(shared, False) and all(shared)):
        return
    raise ConfigError(
        "All replies share their memory with each other or with the global state, so the clients' "
        "own results are lost. state_dict() returns the live tensors: copy it, as with "
        "copy.deepcopy(model.state_dict())."
    )


def _is_one_view(sent: list[Any]) -> bool:
    first = sent[0]
    if not all(is_dense(x) and x.data_ptr() == first.data_ptr() for x in sent):
        return False
    # To put the very same tensor into each reply is deliberate: state_dict() makes new views.
    return first.requires_grad or any(x is not first for x in sent)
