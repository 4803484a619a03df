"""What both of Flower's strategy APIs share: judging a round, and what the strategy is handed."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial, update_wrapper
from typing import Any, ClassVar

from torch import Tensor

from fedsafe_flower._bundle import check_bundle
from fedsafe_flower._metrics import is_count, logger, mend
from fedsafe_flower._quirks import for_privacy, for_qfedavg
from fedsafe_flower._reply import Native, Reply
from fedsafe_flower._resume import match_nodes, restore_server_state, server_state
from fedsafe_flower._seams import called_by, is_a, is_simulation, simulated_nodes
from fedsafe_flower._strategies import CENTRAL_DP, Traits
from fedsafe_flower._wire import Arrays, decode, encode, unpack_evidence
from fedsafe_plugins import (
    ClientUpdate,
    ConfigError,
    FedSafeError,
    Guard,
    Host,
    NoUpdate,
    Outcome,
    State,
    capped_counts,
    pack,
)


class Adapter:
    """Stands between one strategy and its callers, holding no defense logic.

    Each method named in `METHODS` shadows the strategy's own, on the instance, and gets that as
    its first argument, like a client mod. So a subclass keeps its `start`, attributes and
    setters, and its calls to `self.aggregate_train` are guarded.
    """

    API: ClassVar[str]
    AGGREGATE: ClassVar[str]
    METHODS: ClassVar[tuple[str, ...]]

    def __init__(self, strategy: Any, guard: Guard, **offers: Any) -> None:
        check_bundle(guard.config)
        self.strategy, self.guard = strategy, guard
        self.traits = Traits(strategy, self.AGGREGATE)
        self.traits.refuse_unsound(guard)
        name = f"Flower's {type(strategy).__name__} ({self.API})"
        self._host = Host(name, own_rule=not self.traits.averages, commits=True, **offers)
        guard.attach(self._host)
        self.sent: Arrays = {}
        self.sampled: set[str] = set()
        self._state: dict[str, Tensor] = {}
        self._integers: set[str] = set()
        self._applied = False
        self._link: object = None
        self._earlier_ids: dict[str, str] = {}
        for method in self.METHODS:
            own = getattr(strategy, method)
            setattr(strategy, method, update_wrapper(partial(getattr(self, method), own), own))
        strategy.fedsafe_guard = guard

    @cached_property
    def resumed_after(self) -> int:
        """How many rounds an earlier process ran. The first look restores the strategy."""
        classes = [type(layer).__name__ for layer in self.traits.layers]
        if not (checkpoint := self.guard.resume_point({"strategy": [self.API, *classes]})):
            return 0
        restore_server_state(self.traits.layers, checkpoint.server["strategy"])
        self._applied = True
        return checkpoint.rounds

    def is_done(self, server_round: int) -> bool:
        """Flower always counts from 1. A resumed run passes through its done rounds idly."""
        return server_round <= self.resumed_after and self.guard.resume_point() is not None

    def first_arrays(self, arrays: Arrays | None) -> Arrays | None:
        """The arrays that the run must start from, if not these."""
        checkpoint = self.guard.resume_point() if self.resumed_after else None
        if arrays is None:
            return _encoded(checkpoint.state) if checkpoint else None
        state = _read_global(arrays)
        start = self.guard.initial_state(state)
        return None if start is state else _encoded({k: start[k] for k in state if k in start})

    def configure_evaluate(
        self, own: Callable[..., Any], /, server_round: int, *args: Any, **kwargs: Any
    ) -> Any:
        # The last done round is evaluated again: the crash may have come before that.
        return [] if self.is_done(server_round + 1) else own(server_round, *args, **kwargs)

    def evaluate(
        self, own: Callable[..., Any], /, server_round: int, *args: Any, **kwargs: Any
    ) -> Any:
        return None if self.is_done(server_round + 1) else own(server_round, *args, **kwargs)

    def meet(self, link: object, connected: Callable[[], Iterable[object]]) -> None:
        """Before the first messages go out: see who the clients are. `link` leads to them."""
        if self._link is not None:
            return
        simulated = is_simulation(link)
        self.guard.attach(replace(self._host, deployed=not simulated))
        if checkpoint := self.guard.resume_point():
            if simulated and checkpoint.server["nodes"]:
                self._earlier_ids = match_nodes(link, checkpoint.server["nodes"])
                self.guard.rename(self._earlier_ids)
            if self.guard.knows_none_of(map(str, connected())):
                raise ConfigError(
                    "None of the connected nodes is one that the saved run knew, so its history "
                    "would attach to nobody. Map the new node ids to the old ones under `names`, "
                    "and use node authentication, which keeps ids."
                )
        self._link = link

    def commit(self, result: Arrays | None) -> None:
        """Save the run as the strategy's step has left it."""
        if self.guard.config.output_dir:
            state = _read_global(result or self.sent)
            state |= {
                key: state[key].double().round().long() for key in self._integers & state.keys()
            }
            nodes = [self._earlier_ids.get(id_, id_) for id_ in simulated_nodes(self._link)]
            self.guard.commit(state, {"strategy": server_state(self.traits.layers), "nodes": nodes})

    def broadcast(self, arrays: Arrays) -> bytes | None:
        """Begin a round. Returns the instructions for its clients, if there are any."""
        if self.guard.enforcing and not self.traits.private and called_by(*CENTRAL_DP):
            raise ConfigError(
                "Leaving clients out beneath a differential-privacy wrapper would weaken its "
                "guarantee. Call defend() on the wrapper, not on the strategy inside it."
            )
        state = _read_global(arrays)
        self._integers |= {key for key, old in state.items() if not old.is_floating_point()}
        self.sent, self._state = arrays, self._judged(state)
        instructions = self.guard.instructions(self._state)
        return pack(instructions) if instructions else None

    def judge(self, replies: Sequence[Reply[Native]], errors: Mapping[str, str]) -> Outcome:
        """Run the guard's round. Whoever was sampled and gave no reply is lost."""
        if not self.sent:
            raise ConfigError(
                f"{self.AGGREGATE} was called before the strategy configured a round, so there is "
                "no global state to judge against. Configure each round through the strategy."
            )
        silent = (self.sampled | errors.keys()) - {reply.id for reply in replies}
        lost = [NoUpdate(id_, "lost", errors.get(id_, "no reply came")) for id_ in silent]
        return self.guard.run_round(self._state, [*map(self._update, replies), *lost])

    def survivors(self, outcome: Outcome, replies: Sequence[Reply[Native]]) -> list[Reply[Native]]:
        """The replies that the strategy may see, in the order in which they came."""
        kept = self._tidy([reply for reply in replies if reply.id in outcome.shares])
        if self.traits.averages:
            return kept  # They only feed the metrics: the model comes from `mean`.
        updates = {update.client_id: update for update in outcome.survivors}
        keys = self._shared(kept)
        kept = [self._as_judged(reply, updates[reply.id], keys) for reply in kept]
        if hasattr(self.traits.core, "train_loss_key") and is_a(self.traits.core, "QFedAvg"):
            ratio = self.guard.config.max_examples_ratio
            kept = for_qfedavg(kept, self._state, self.traits.core, ratio)
        if self.traits.private:
            accounted = any(getattr(layer, "accountant", None) for layer in self.traits.layers)
            kept = for_privacy(kept, replies, self._state, equal=accounted)
        return kept

    def evaluations(self, replies: Sequence[Reply[Native]]) -> list[Reply[Native]]:
        """The evaluation replies that can be averaged."""
        # An app's own aggregation may do without counts.
        counted = self.traits.counts_evaluations or any(is_count(r.count) for r in replies)
        kept = [r for r in replies if not r.problem and (is_count(r.count) or not counted)]
        if dropped := len(replies) - len(kept):
            logger.warning("fedsafe: left out %d unusable evaluation replies", dropped)
        return self._tidy(kept)

    def mean(self, outcome: Outcome, survivors: Sequence[Reply[Native]]) -> Arrays:
        """The defended mean, or the result of the listed rule."""
        return _encoded({key: outcome.state[key] for key in self._shared(survivors)})

    def repairs(self, outcome: Outcome, result: Arrays) -> Iterator[tuple[str, bytes]]:
        """What must be replaced in the strategy's result for it to keep the model's dtypes.

        Flower averages integer buffers into floats, which would fail every reply next round.
        """
        self._applied = True
        for key, new in decode({key: result[key] for key in self._state if key in result}).items():
            dtype = self._state[key].dtype
            if key in self._integers and not self.traits.private:
                yield key, encode(outcome.state[key])
            elif new.dtype != dtype:
                yield key, encode((new.round() if key in self._integers else new).to(dtype))

    def finish(self) -> None:
        """End the run. Raises if no round was guarded, or none changed the model."""
        self.guard.finish()
        if self.guard.enforcing and not self._applied:
            raise FedSafeError(
                f"{type(self.strategy).__name__} returned no model in any round, so it is "
                "untrained. See Flower's log: it may need more replies than were left."
            )

    def _update(self, reply: Reply[Native]) -> ClientUpdate | NoUpdate:
        count = reply.count
        if count is None and (not reply.arrays or reply.arrays == self.sent):
            return NoUpdate(reply.id, "idle", "sent no example count and no change")
        if reply.problem:
            return NoUpdate(reply.id, "rejected", reply.problem)
        if count is None and self.traits.averages:
            return NoUpdate(reply.id, "rejected", "its metrics hold no example count")
        try:
            state, evidence = decode(reply.arrays), unpack_evidence(reply.evidence)
        except FedSafeError as error:
            return NoUpdate(reply.id, "rejected", str(error))
        return ClientUpdate(reply.id, self._judged(state), 1 if count is None else count, evidence)

    def _judged(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.guard.enforcing:
            return state
        # Left alone, Flower turns integer buffers into floats, through no client's fault.
        return {key: tensor for key, tensor in state.items() if key not in self._integers}

    def _tidy(self, replies: Sequence[Reply[Native]]) -> list[Reply[Native]]:
        ratio = self.guard.config.max_examples_ratio
        counts = capped_counts([reply.count or 1 for reply in replies], ratio)
        reports = mend([reply.metrics for reply in replies], same_keys=self.traits.same_keys)
        return [
            replace(reply, count=_whole(count), metrics=report)
            for reply, count, report in zip(replies, counts, reports, strict=True)
        ]

    def _shared(self, replies: Sequence[Reply[Native]]) -> list[str]:
        """As in Flower, an array that all clients keep to themselves drops out of the model."""
        return [key for key in self._state if any(key in reply.arrays for reply in replies)]

    def _as_judged(
        self, reply: Reply[Native], update: ClientUpdate, keys: list[str]
    ) -> Reply[Native]:
        # Flower pairs arrays by position and sums in the first reply's dtype, so both are made
        # the global state's.
        arrays = {}
        changed = self.guard.having("pre_aggregate") or self.guard.having("tamper")
        for key in keys:
            new, dtype = update.state[key], self._state[key].dtype
            as_sent = new.dtype == dtype and key in reply.arrays and not changed
            arrays[key] = reply.arrays[key] if as_sent else encode(new.to(dtype))
        return replace(reply, arrays=arrays, count=_whole(update.num_examples))


def figures(outcome: Outcome) -> dict[str, int]:
    """What a round adds to Flower's own metrics."""
    return {
        "fedsafe-flagged": len(outcome.flagged),
        "fedsafe-lost": sum(verdict.status == "lost" for verdict in outcome.verdicts.values()),
        "fedsafe-skipped": int(outcome.skip_reason is not None),
    }


def _encoded(state: State) -> Arrays:
    return {key: encode(tensor) for key, tensor in state.items()}


def _whole(count: float) -> float:
    return int(count) if count % 1 == 0 else count


def _read_global(arrays: Arrays) -> dict[str, Tensor]:
    try:
        return decode(arrays)
    except FedSafeError as error:
        raise ConfigError(
            f"In the global model, {error}. Raw bytes and XGBoost trees can't be judged: "
            "send NumPy or torch arrays."
        ) from None
