"""SCAFFOLD's control variates, which reach every client's training and so need guarding too.

A client moves its variate c_i by (x - x_i) / (steps * rate) - c, and the server moves c by the
sum of these over the number of clients. A poisoned x_i that was clipped or outvoted would come
back through c, so both move by the defended update instead, and c stays the mean of all c_i.
"""

from collections.abc import Collection, Sequence
from types import SimpleNamespace
from typing import cast

from torch import Tensor

from fedsafe_plugins import Outcome, State


class ControlVariates:
    """Keeps the script's list of c_i in step with the guard's verdicts."""

    def __init__(self, has_rule: bool) -> None:
        self.span: float | None = None
        """Steps * rate in this round, known where the script uses OpenFedLLM's trainers."""
        self._has_rule = has_rule
        self.local: list[State] = []
        self._settled: Sequence[State] = ()

    def hold(self, local: list[State]) -> None:
        """Take the list in which the script stores each new c_i before the round is judged."""
        self.local, self._settled = local, tuple(local)

    def end_round(self, applied: bool) -> None:
        """Keep the c_i of a round that was applied, and take back those of one that wasn't."""
        if not applied:
            self.local[:] = self._settled
        self.hold(self.local)

    def settle(self, call: SimpleNamespace, outcome: Outcome) -> State:
        """Take back what the verdicts deny each client, and return the sum of what is left."""
        shared, claims = call.auxiliary_info
        trust = {int(id_): outcome.verdicts[id_].weight for id_ in outcome.shares}
        if self._has_rule:
            defended: dict[int, State] = dict.fromkeys(trust, outcome.state)
        else:
            defended = {int(update.client_id): update.state for update in outcome.survivors}

        def move(key: str, clients: Collection[int]) -> Tensor:
            if not self.span:
                return cast(Tensor, sum(trust[id_] * claims[id_][key] for id_ in clients))
            total: Tensor = shared[key] * -sum(trust[id_] for id_ in clients)
            for id_ in clients:
                total.add_(call.global_dict[key] - defended[id_][key], alpha=trust[id_] / self.span)
            return total

        for id_, before in enumerate(self._settled):
            if id_ not in trust:
                self.local[id_] = before
            elif trust[id_] < 1 or defended[id_] is not call.local_dict_list[id_]:
                self.local[id_] = {key: move(key, [id_]).add_(before[key]) for key in shared}
        return {key: move(key, trust) for key in shared}
