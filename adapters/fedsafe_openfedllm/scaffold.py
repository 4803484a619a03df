"""SCAFFOLD's control variates, which reach every client's training and so need guarding too.

A client moves its variate c_i by (x - x_i) / (steps * rate) - c, and the server moves c by the
sum of these over the number of clients. A poisoned x_i that was clipped or outvoted would come
back through c, so both move by the defended update instead, and c stays the mean of all c_i.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace

import torch
from torch import Tensor

from fedsafe_plugins import Changes, Layout, Outcome, State


def is_usable(delta: object, global_state: State) -> bool:
    """Whether a client's change of variate is finite, and shaped like the model."""
    return (
        isinstance(delta, Mapping)
        and delta.keys() == global_state.keys()
        and all(
            isinstance(tensor, Tensor) and tensor.shape == global_state[key].shape
            for key, tensor in delta.items()
        )
        and bool(torch.stack([tensor.sum() for tensor in delta.values()]).isfinite().all())
    )


class ControlVariates:
    """Keeps the script's list of c_i in step with the guard's verdicts."""

    def __init__(self, has_rule: bool) -> None:
        self.span: float | None = None
        """Steps * rate in this round, known where the script uses OpenFedLLM's trainers."""
        self._has_rule = has_rule
        self._local: list[State] = []
        self._settled: Sequence[State] = ()

    def hold(self, local: list[State]) -> None:
        """Take the list in which the script stores each new c_i before the round is judged."""
        self._local, self._settled = local, tuple(local)

    def settle(self, call: SimpleNamespace, outcome: Outcome) -> State:
        """Take back what the verdicts deny each client, and return the sum of what is left."""
        shared, claims = call.auxiliary_info
        layout = Layout(call.global_dict)
        updates = outcome.survivors
        if self._has_rule:
            updates = [replace(update, state=outcome.state) for update in updates]
        trust = {int(u.client_id): outcome.verdicts[u.client_id].weight for u in updates}
        changes = Changes(layout, updates)

        def move(weights: Mapping[int, float]) -> Tensor:
            if not self.span:
                parts = (weight * layout.flatten(claims[id_]) for id_, weight in weights.items())
                return sum(parts, layout.empty(layout.size).zero_())
            total = changes.weighted_sum(torch.tensor([weights.get(id_, 0.0) for id_ in trust]))
            return layout.flatten(shared).mul_(-sum(weights.values())).sub_(total / self.span)

        states = {int(update.client_id): update.state for update in updates}
        for id_, before in enumerate(self._settled):
            if id_ not in trust:
                self._local[id_] = before
            elif trust[id_] < 1 or states[id_] is not call.local_dict_list[id_]:
                self._local[id_] = Layout(before).apply(move({id_: trust[id_]}), before)
        self.hold(self._local)
        return layout.unflatten(move(trust)) if trust else {}
