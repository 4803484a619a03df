"""The server of an MPI simulation or a cross-silo run."""

import json
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from pkgutil import resolve_name
from typing import Any
from unittest import mock

from fedsafe_fedml import wire
from fedsafe_fedml.session import ONE_MODEL, snapshot, start_session
from fedsafe_fedml.setups import build_guard, describe_host, runs_own_security
from fedsafe_plugins import (
    ConfigSource,
    Guard,
    Handover,
    Installation,
    Mean,
    Reply,
    State,
    Survivors,
    cast_like,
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
        self._args, self._inbox = args, inbox
        self._cross_silo = args.training_type == "cross_silo"
        host = describe_host(
            args, inbox.aggregator, model=inbox.aggregator.model, device=inbox.device
        )
        self._session, start = start_session(installation, guard, host, inbox.aggregator, inbox)
        # Only a round's end stops the clients, so a run that is complete repeats its last, idly.
        self.first_round: int = min(self._session.resumed_after, args.comm_round - 1)
        self._instructions = wire.encode(self._session.broadcast(start))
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
            if self._is_first_exchange and not self._session.host.problems:
                # FedML took it from `get_model_params()`, which may miss a start that we set.
                message.add(wire.MODEL, self._session.sent)
                message.add(wire.FIRST_ROUND, self.first_round)
        stock(message)

    def receive(self, stock: Callable[..., None], kind: object, message: Any) -> None:
        if wire.has_model(message):
            self._evidence[message.get_sender_id()] = wire.decode(message.get(wire.FIELD))
            # FedML stores a plain dict unread. In anything else, one bad value would crash it.
            state = dict(sent) if isinstance(sent := message.get(wire.MODEL), Mapping) else {}
            self._session.work_around(lambda: message.add(wire.MODEL, state))
        stock(kind, message)

    def finish(self, stock: Callable[[], None]) -> None:
        stock()
        self._session.finish()

    def aggregate(self, stock: Callable[[], Any]) -> Any:
        session, inbox = self._session, self._inbox
        more: list[Any] = [[], []]  # Across silos FedML also returns the pairs and their positions.
        self._is_first_exchange, state, stepped = False, None, None

        def step(handover: Handover) -> State | None:
            nonlocal more, stepped
            match handover:
                case Mean(mean):
                    result = self._aggregate_only(stock, [(1, mean)])
                case Survivors(survivors):
                    result = self._aggregate_only(stock, [(x.count, x.state) for x in survivors])
                case _:
                    result = stock()
            # What goes out, and not `get_model_params()`, which may read an older checkpoint.
            stepped, *more = result if self._cross_silo else (result,)
            if session.host.problems or not (
                isinstance(stepped, Mapping) and stepped.keys() == session.sent.keys()
            ):
                session.describe(problems=session.host.problems or (f"The aggregator {ONE_MODEL}",))
                return None
            return snapshot(stepped)

        if not session.is_done(self._args.round_idx + 1):
            self._attack()
            replies = [
                Reply(
                    self._ids[sender], inbox.model_dict[slot], inbox.sample_num_dict[slot], evidence
                )
                for slot, sender in enumerate(self._senders)
                for evidence in [self._evidence.pop(sender, None)]
            ]
            state = session.aggregate(replies, step).state
        state = stepped if session.host.problems else OrderedDict(state or session.sent)
        self._instructions = None
        if self._args.round_idx + 1 < self._args.comm_round:
            self._instructions = wire.encode(session.broadcast(state or {}))
        return (state, *more) if self._cross_silo else state

    def _aggregate_only(self, stock: Callable[[], Any], pairs: list[tuple[float, State]]) -> Any:
        self._store([(count, cast_like(state, self._session.sent)) for count, state in pairs])
        size = "client_num" if self._cross_silo else "worker_num"
        with mock.patch.object(self._inbox, size, len(pairs)):
            return stock()

    def _attack(self) -> None:
        attacker, inbox = self._attacker.get_instance(), self._inbox
        if runs_own_security(self._args) and self._attacker.is_model_attack(attacker):
            pairs = [
                (inbox.sample_num_dict[i], inbox.model_dict[i]) for i in sorted(inbox.model_dict)
            ]
            self._store(attacker.attack_model(pairs, self._session.sent))

    def _store(self, pairs: list[tuple[float, State]]) -> None:
        for slot, (count, state) in enumerate(pairs):
            self._inbox.sample_num_dict[slot], self._inbox.model_dict[slot] = count, state
