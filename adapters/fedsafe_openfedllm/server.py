"""The server's side: handing a round's result to OpenFedLLM's own server step."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from fedsafe_openfedllm.scaffold import ControlVariates
from fedsafe_plugins import (
    Evidence,
    Guard,
    Handover,
    Mean,
    Reply,
    Session,
    State,
    Toolkit,
    Values,
    cast_like,
    copy_values,
)

# These three ignore example counts, and step the global tensors in place.
ADAPTIVE = ("fedadagrad", "fedyogi", "fedadam")
ALGORITHMS = ("fedavg", "fedprox", "fedavgm", "scaffold", *ADAPTIVE)


class Server:
    """Stands in front of `global_aggregate`, whose arguments hold all of the server's state."""

    def __init__(self, guard: Guard) -> None:
        self.variates = ControlVariates(has_rule=bool(guard.plugins_with("aggregate")))
        self.toolkit = Toolkit(get_optimizer=self._get_state, set_optimizer=self._set_state)
        self._held: list[Any] = []
        self._skipped = 0

    def hold(self, call: SimpleNamespace) -> Any:
        """Take the optimiser's state from a call. Returns SCAFFOLD's c, or else None."""
        shared = call.auxiliary_info[0] if call.auxiliary_info else None
        self._held = [each for each in (call.proxy_dict, call.opt_proxy_dict, shared) if each]
        return shared

    def aggregate(
        self,
        session: Session,
        original: Callable[..., Any],
        call: SimpleNamespace,
        evidence: Mapping[int, Evidence],
    ) -> Any:
        """Return `(global_dict, global_auxiliary)`, as `original` does."""
        algorithm, shared = call.fed_args.fed_alg, self.hold(call)

        def step(handover: Handover) -> State:
            nonlocal shared
            start = dict(session.sent)
            arguments = vars(call) | {
                "global_dict": copy_values(start) if algorithm in ADAPTIVE else start
            }
            if isinstance(handover, Mean):
                # As the only client, the defended state counts in full under every algorithm.
                # Momentum starts at index 0, which has to be the first round that is applied.
                only = {"local_dict_list": [handover.state], "sample_num_list": [1]}
                arguments |= only | {
                    "clients_this_round": [0],
                    "round_idx": call.round_idx - self._skipped,
                }
                if algorithm == "scaffold":
                    arguments["auxiliary_info"] = (
                        shared,
                        [self.variates.settle(call, handover.outcome)],
                    )
            state, shared = original(**arguments)
            return state

        replies = [
            Reply(
                str(client),
                call.local_dict_list[client],
                1 if algorithm in ADAPTIVE else call.sample_num_list[client],
                evidence.get(client),
                side_state={"control variate": call.auxiliary_info[1][client]}
                if algorithm == "scaffold"
                else {},
            )
            for client in call.clients_this_round
        ]
        result = session.aggregate(replies, step)
        self._skipped += not result.applied
        self.variates.end_round(result.applied)
        call.global_dict.update(result.state or {})
        return call.global_dict, shared

    def _get_state(self) -> Values:
        tensors = [*self._held, *filter(None, self.variates.local)]
        return {"tensors": tensors, "skipped": self._skipped}

    def _set_state(self, saved: Values) -> None:
        if not (self._held or self.variates.local):  # The script has yet to build its state.
            return
        self._skipped, tensors = saved["skipped"], iter(saved["tensors"])
        for own in self._held:
            own.update(cast_like(next(tensors), own))
        for id_, own in enumerate(self.variates.local):
            self.variates.local[id_] = own and cast_like(next(tensors), own)
