"""The server of an MPI simulation or a cross-silo run."""

import json
from collections.abc import Callable, Mapping, Sequence
from itertools import starmap
from pkgutil import resolve_name
from typing import Any

from fedsafe_fedml import wire
from fedsafe_fedml.rounds import Rounds
from fedsafe_fedml.setups import build_guard, check_setup, describe_host, runs_own_security
from fedsafe_plugins import (
    MAX_EVIDENCE_BYTES,
    ClientUpdate,
    ConfigSource,
    FedSafeError,
    Guard,
    Installation,
    NoUpdate,
    Outcome,
    State,
)


def build_server(
    installation: Installation,
    config: ConfigSource | Guard,
    stock: Callable[..., None],
    manager: Any,
    args: Any,
    inbox: Any,
    *rest: Any,
) -> None:
    """Stands in for the constructor of a server's message loop."""
    check_setup(args)
    # Whatever can be refused comes before FedML opens its connections.
    server = _Server(installation, build_guard(args, config), args, inbox)
    stock(manager, args, inbox, *rest)
    args.round_idx = server.first_round
    installation.wrap(manager, "send_message", server.send)
    installation.wrap(manager, "receive_message", server.receive)
    installation.wrap(manager, "finish", server.finish)
    installation.wrap(inbox, "aggregate", server.aggregate)


class _Server:
    """Judges the replies in `inbox`, and leaves there only what FedML should aggregate.

    `inbox` is FedML's FedMLAggregator or its MPI twin, with one slot for each sender.
    """

    def __init__(self, installation: Installation, guard: Guard, args: Any, inbox: Any) -> None:
        self._guard = guard
        self._args = args
        self._inbox = inbox
        self._cross_silo = args.training_type == "cross_silo"
        self._host = describe_host(args, inbox.aggregator, model=inbox.aggregator.model)
        self._rounds = Rounds(installation, guard, self._host, inbox.aggregator, inbox)
        # Only a round's end stops the clients, so a run that is complete repeats its last, idly.
        self.first_round: int = min(self._rounds.resumed_after, args.comm_round - 1)
        self._instructions = wire.encode(self._rounds.instructions)
        self._senders: Sequence[int] = (
            json.loads(args.client_id_list) if self._cross_silo else range(1, args.worker_num)
        )
        self._is_first_exchange = True
        self._ids: dict[int, str] = {}
        self._evidence: dict[int, object] = {}
        self._attacker = resolve_name("fedml.core.security.fedml_attacker:FedMLAttacker")
        # FedML would stage its simulated attack after the guard has looked. `_attack` does it.
        installation.replace(self._attacker.get_instance(), "is_model_attack", lambda: False)

    def send(self, stock: Callable[..., None], message: Any) -> None:
        if wire.has_model(message):
            # A silo is a client. An MPI rank plays whichever client was sampled for it.
            receiver = message.get_receiver_id()
            self._ids[receiver] = str(receiver if self._cross_silo else message.get("client_idx"))
            message.add(wire.FIELD, self._instructions)
            if self._is_first_exchange:
                # FedML took it from `get_model_params()`, which may miss a start that we set.
                message.add(wire.MODEL, self._rounds.sent)
            if self._is_first_exchange and self.first_round:
                message.add(wire.FIRST_ROUND, self.first_round)
        stock(message)

    def receive(self, stock: Callable[..., None], kind: object, message: Any) -> None:
        if wire.has_model(message):
            self._evidence[message.get_sender_id()] = message.get(wire.FIELD)
            if self._guard.enforcing:
                # FedML stores a plain dict unread. In anything else, one bad value would crash it.
                state = message.get(wire.MODEL)
                message.add(wire.MODEL, dict(state) if isinstance(state, Mapping) else {})
        stock(kind, message)

    def finish(self, stock: Callable[[], None]) -> None:
        stock()
        self._guard.finish()

    def aggregate(self, stock: Callable[[], Any]) -> Any:
        self._is_first_exchange = False
        if self._args.round_idx < self._rounds.resumed_after:
            return self._unchanged()
        if runs_own_security(self._args):
            self._attack()
        outcome = self._rounds.judge(starmap(self._reply, enumerate(self._senders)))
        result = self._enforce(stock, outcome) if self._guard.enforcing else stock()
        self._evidence, self._instructions = {}, None
        # What goes out, and not `get_model_params()`, which may read an older checkpoint.
        self._rounds.commit(state := result[0] if self._cross_silo else result)
        if self._args.round_idx + 1 < self._args.comm_round:
            self._rounds.begin(state)
            self._instructions = wire.encode(self._rounds.instructions)
        return result

    def _reply(self, slot: int, sender: int) -> ClientUpdate | NoUpdate:
        try:
            evidence = wire.decode(self._evidence.get(sender), MAX_EVIDENCE_BYTES)
        except FedSafeError as error:
            return NoUpdate(self._ids[sender], "rejected", f"its evidence is unreadable: {error}")
        state, count = self._inbox.model_dict[slot], self._inbox.sample_num_dict[slot]
        return ClientUpdate(self._ids[sender], state, count, evidence)

    def _enforce(self, stock: Callable[[], Any], outcome: Outcome) -> Any:
        if outcome.skipped:
            return self._unchanged()
        slots = {self._ids[sender]: slot for slot, sender in enumerate(self._senders)}
        if self._host.own_rule:
            survivors = sorted(outcome.survivors, key=lambda update: slots[update.client_id])
            pairs = [(update.num_examples, update.state) for update in survivors]
        else:
            pairs = [(1, outcome.state)]
        self._store([(count, self._rounds.conform(state)) for count, state in pairs])
        size = "client_num" if self._cross_silo else "worker_num"
        setattr(self._inbox, size, len(pairs))
        try:
            return stock()
        finally:
            setattr(self._inbox, size, len(slots))

    def _unchanged(self) -> Any:
        return (self._rounds.sent, [], []) if self._cross_silo else self._rounds.sent

    def _attack(self) -> None:
        attacker, inbox = self._attacker.get_instance(), self._inbox
        if self._attacker.is_model_attack(attacker):
            pairs = [
                (inbox.sample_num_dict[i], inbox.model_dict[i]) for i in sorted(inbox.model_dict)
            ]
            self._store(attacker.attack_model(pairs, self._rounds.sent))

    def _store(self, pairs: list[tuple[float, State]]) -> None:
        for slot, (count, state) in enumerate(pairs):
            self._inbox.sample_num_dict[slot], self._inbox.model_dict[slot] = count, state
