"""The server's side: judging a round, and handing the result to OpenFedLLM's own server step."""

import re
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from fedsafe_openfedllm.scaffold import ControlVariates, is_usable
from fedsafe_plugins import (
    ClientUpdate,
    ConfigError,
    Evidence,
    Guard,
    NoUpdate,
    report_guarded_round,
)

# These three ignore example counts, and step the global tensors in place.
ADAPTIVE = ("fedadagrad", "fedyogi", "fedadam")
ALGORITHMS = ("fedavg", "fedprox", "fedavgm", "scaffold", *ADAPTIVE)


def check_algorithm(name: str, guard: Guard) -> None:
    """Refuse a name that OpenFedLLM would misread, or whose rule may be more than a mean."""
    if guard.enforcing and not (name in ALGORITHMS or re.fullmatch(r"local\d", name)):
        raise ConfigError(
            f"--fed_alg {name} can't be guarded. Use {', '.join(ALGORITHMS)}, or local0 to local9."
        )


def shared_variate(call: SimpleNamespace) -> Any:
    """SCAFFOLD's c, which every round must hand back; None under other algorithms."""
    return call.auxiliary_info[0] if call.auxiliary_info else None


class Server:
    """Stands in front of `global_aggregate`."""

    def __init__(self, guard: Guard) -> None:
        self.variates = ControlVariates(has_rule=bool(guard.having("aggregate")))
        self._guard = guard
        self.skipped = 0

    def aggregate(
        self, original: Callable[..., Any], call: SimpleNamespace, evidence: Mapping[int, Evidence]
    ) -> Any:
        """Return `(global_dict, global_auxiliary)`, as `original` does."""
        algorithm, broadcast = call.fed_args.fed_alg, dict(call.global_dict)
        replies = [_reply(call, id_, evidence.get(id_, {})) for id_ in call.clients_this_round]
        outcome = self._guard.run_round(broadcast, replies)
        report_guarded_round()
        if algorithm in ADAPTIVE and self._guard.defenses:  # they may keep what they were shown
            call.global_dict.update({key: tensor.clone() for key, tensor in broadcast.items()})
        if not self._guard.enforcing:
            return original(**vars(call))
        shared = shared_variate(call)
        if algorithm == "scaffold":
            call.auxiliary_info = shared, [self.variates.settle(call, outcome)]
        if outcome.skipped:
            self.skipped += 1
            return call.global_dict, shared
        # As the only client, the defended state counts in full under every algorithm.
        call.local_dict_list, call.sample_num_list = [outcome.state], [1]
        call.clients_this_round = [0]
        # Momentum starts at index 0, which has to be the first round that is applied.
        call.round_idx -= self.skipped
        return original(**vars(call))


def _reply(call: SimpleNamespace, client: int, evidence: Evidence) -> ClientUpdate | NoUpdate:
    algorithm = call.fed_args.fed_alg
    update = ClientUpdate(
        client_id=str(client),
        state=call.local_dict_list[client],
        num_examples=1 if algorithm in ADAPTIVE else call.sample_num_list[client],
        evidence=evidence,
    )
    if algorithm == "scaffold" and not is_usable(call.auxiliary_info[1][client], call.global_dict):
        return NoUpdate(str(client), "rejected", "its control variate is misshapen or not finite")
    return update
