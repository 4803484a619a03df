"""What both of Flower's strategy APIs share: judging a round, and what the strategy is handed."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, update_wrapper
from statistics import median_low
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor

from fedsafe_flower._metrics import capped, logger, mend
from fedsafe_flower._seams import called_by, is_a
from fedsafe_flower._wire import Arrays, decode, encode, unpack_evidence
from fedsafe_plugins import (
    ClientUpdate,
    ConfigError,
    FedSafeError,
    Guard,
    Host,
    NoUpdate,
    Outcome,
    pack,
)

Native = TypeVar("Native")

# Flower's classes whose aggregation is a weighted mean, then perhaps a server step.
AVERAGING = {"FedAvg", "FedAvgM", "FedAdagrad", "FedAdam", "FedYogi", "FaultTolerantFedAvg"}
CENTRAL_DP = ("DifferentialPrivacy", "DPFedAvg")
RAW_BYTES = ("FedXgb", "FedAvgAndroid")


@dataclass(frozen=True, eq=False)
class Reply(Generic[Native]):
    """One training reply, in either API's terms. `native` is what Flower received."""

    id: str
    native: Native
    arrays: Arrays = field(default_factory=dict)
    count: Any = None
    metrics: Mapping[str, Any] = field(default_factory=dict)
    evidence: object = None
    problem: str | None = None


class Adapter(Generic[Native]):
    """Stands between one strategy and its callers, holding no defense logic.

    Each method named in `METHODS` shadows the strategy's own, on the instance, and gets that as
    its first argument, like a client mod. So a subclass keeps its `start`, attributes and
    setters, and its calls to `self.aggregate_train` are guarded.
    """

    API: ClassVar[str]
    AGGREGATE: ClassVar[str]
    METHODS: ClassVar[tuple[str, ...]]

    def __init__(self, strategy: Any, guard: Guard, **offers: Any) -> None:
        self.strategy, self.guard = strategy, guard
        # Flower's wrappers keep what they wrap in `strategy`.
        self.layers = list(_layers(strategy))
        self.private = any(is_a(layer, *CENTRAL_DP) for layer in self.layers)
        self.aggregators = _aggregators(strategy, self.AGGREGATE)
        self.averages = self.aggregators <= AVERAGING
        self._refuse_unsound()
        name = f"Flower's {type(strategy).__name__} ({self.API})"
        guard.attach(Host(name, own_rule=not self.averages, **offers))
        self.sent: Arrays = {}
        self.state: dict[str, Tensor] = {}
        self.sampled: set[str] = set()
        self._integers: set[str] = set()
        self._applied = False
        for method in self.METHODS:
            own = getattr(strategy, method)
            setattr(strategy, method, update_wrapper(partial(getattr(self, method), own), own))
        strategy.fedsafe_guard = guard

    def _refuse_unsound(self) -> None:
        for layer in self.layers:
            name = type(layer).__name__
            if "fedsafe_guard" in vars(layer):
                raise ConfigError(f"{name} is already defended. List every defense in one config.")
            if is_a(layer, *RAW_BYTES):
                raise ConfigError(
                    f"{name} exchanges trees or raw bytes, and only numeric arrays can be judged. "
                    "Use a strategy over NumPy or torch arrays, or run this one undefended."
                )
        hooks = ("score_clients", "pre_aggregate", "aggregate")
        judges = [name for hook in hooks for name in self.guard.having(hook)]
        if self.private and self.guard.enforcing and judges:
            raise ConfigError(
                f"{judges[0]} would weaken differential privacy: the noise is calibrated to a "
                "fixed number of equally weighted clients. Use 'defenses: []' or 'mode: monitor'."
            )

    def first_arrays(self, arrays: Arrays) -> Arrays | None:
        """The arrays that a defense wants the run to start from, if not these."""
        state = _read_global(arrays)
        start = self.guard.initial_state(state)
        return None if start is state else {key: encode(start[key]) for key in state}

    def broadcast(self, arrays: Arrays) -> bytes | None:
        """Begin a round. Returns the instructions for its clients, if there are any."""
        if self.guard.enforcing and called_by(*CENTRAL_DP):
            raise ConfigError(
                "Leaving clients out beneath a differential-privacy wrapper would weaken its "
                "guarantee. Call defend() on the wrapper, not on the strategy inside it."
            )
        self.sent, self.state = arrays, _read_global(arrays)
        self._integers |= {key for key, old in self.state.items() if not old.is_floating_point()}
        if not self.guard.enforcing:
            # Left alone, Flower turns integer buffers into floats, through no client's fault.
            self.state = self._judged(self.state)
        instructions = self.guard.instructions(self.state)
        return pack(instructions) if instructions else None

    def judge(self, replies: Sequence[Reply[Native]], errors: Mapping[str, str]) -> Outcome:
        """Run the guard's round. Whoever was sampled and gave no reply is lost."""
        if not self.state:
            raise ConfigError(
                f"{self.AGGREGATE} was called before the strategy configured a round, so there is "
                "no global state to judge against. Configure each round through the strategy."
            )
        silent = (self.sampled | errors.keys()) - {reply.id for reply in replies}
        lost = [NoUpdate(id_, "lost", errors.get(id_, "no reply came")) for id_ in silent]
        return self.guard.run_round(self.state, [*map(self._update, replies), *lost])

    def _update(self, reply: Reply[Native]) -> ClientUpdate | NoUpdate:
        count = reply.count
        if count is None and (not reply.arrays or reply.arrays == self.sent):
            return NoUpdate(reply.id, "idle", "sent no example count and no change")
        if reply.problem:
            return NoUpdate(reply.id, "rejected", reply.problem)
        if count is None and self.averages:
            return NoUpdate(reply.id, "rejected", "its metrics hold no example count")
        try:
            state, evidence = decode(reply.arrays), unpack_evidence(reply.evidence)
        except FedSafeError as error:
            return NoUpdate(reply.id, "rejected", str(error))
        state = state if self.guard.enforcing else self._judged(state)
        return ClientUpdate(reply.id, state, 1 if count is None else count, evidence)

    def _judged(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        return {key: tensor for key, tensor in state.items() if key not in self._integers}

    def survivors(
        self, outcome: Outcome, replies: Sequence[Reply[Native]], *, same_keys: bool
    ) -> list[Reply[Native]]:
        """The replies that the strategy may see, in the order in which they came."""
        kept = [reply for reply in replies if reply.id in outcome.shares]
        metrics = mend([reply.metrics for reply in kept], same_keys=same_keys)
        kept = [replace(reply, metrics=own) for reply, own in zip(kept, metrics, strict=True)]
        if self.averages:
            # These only feed the metrics: the model comes from `mean`.
            counts = capped([reply.count for reply in kept], self.guard.config.max_examples_ratio)
            return [replace(reply, count=n) for reply, n in zip(kept, counts, strict=True)]
        updates = {update.client_id: update for update in outcome.survivors}
        kept = [self._as_judged(reply, updates[reply.id]) for reply in kept]
        if self.private:
            # A zero update stands in for each dropped reply, so the noise stays calibrated.
            zero = replace(kept[0], arrays=self.sent, count=median_low(r.count for r in kept))
            dropped = [reply for reply in replies if reply.id not in updates]
            kept += [replace(zero, id=reply.id, native=reply.native) for reply in dropped]
        return kept

    def _as_judged(self, reply: Reply[Native], update: ClientUpdate) -> Reply[Native]:
        # Flower pairs arrays by position and sums in the first reply's dtype, so both are made
        # the global state's.
        arrays = {}
        rewritten = bool(self.guard.having("pre_aggregate"))
        for key, old in self.state.items():
            new = update.state[key]
            same = new.dtype == old.dtype and not rewritten
            arrays[key] = reply.arrays[key] if same else encode(new.to(old.dtype))
        count = update.num_examples
        return replace(reply, arrays=arrays, count=int(count) if count % 1 == 0 else count)

    def mean(self, outcome: Outcome) -> Arrays:
        """The defended mean."""
        self._applied = True if self.aggregators == {"FedAvg"} else self._applied
        return {key: encode(tensor) for key, tensor in outcome.state.items()}

    def integers(self, outcome: Outcome, result: Arrays) -> Iterator[tuple[str, bytes]]:
        """The integer buffers of a strategy's result. As floats, they'd fail every next reply."""
        self._applied = True
        for key in self._integers & result.keys():
            if not self.private:
                yield key, encode(outcome.state[key])
            elif (noised := decode({key: result[key]})[key]).is_floating_point():
                yield key, encode(noised.round().to(self.state[key].dtype))

    def finish(self) -> None:
        """End the run. Raises if no round was guarded, or none changed the model."""
        self.guard.finish()
        if self.guard.enforcing and not self._applied:
            raise FedSafeError(
                f"{type(self.strategy).__name__} returned no model in any round, so it is "
                "untrained. See Flower's log: it may need more replies than were left."
            )


def counts_of(outcome: Outcome) -> dict[str, int]:
    """The round's figures, for Flower's own metrics."""
    return {
        "fedsafe-flagged": len(outcome.flagged),
        "fedsafe-lost": sum(verdict.status == "lost" for verdict in outcome.verdicts.values()),
        "fedsafe-skipped": int(outcome.skip_reason is not None),
    }


def warn_of_dropped(total: int, kept: int) -> None:
    """Say that evaluation replies were left out."""
    if kept < total:
        logger.warning("fedsafe: left out %d evaluation replies with no valid count", total - kept)


def _read_global(arrays: Arrays) -> dict[str, Tensor]:
    try:
        return decode(arrays)
    except FedSafeError as error:
        raise ConfigError(
            f"In the global model, {error}. Raw bytes and XGBoost trees can't be judged: "
            "send NumPy or torch arrays."
        ) from None


def _layers(strategy: object) -> Iterable[Any]:
    while hasattr(strategy, "aggregate_evaluate"):
        yield strategy
        strategy = getattr(strategy, "strategy", None)


def _aggregators(strategy: object, method: str) -> set[str]:
    """Who has a hand in aggregating: Flower's classes by name, and "user" for anybody else."""
    owners = [kind for kind in type(strategy).__mro__ if method in vars(kind)]
    names = {kind.__name__ if kind.__module__.startswith("flwr.") else "user" for kind in owners}
    return (names | {"user"} if method in vars(strategy) else names) - {"Strategy"}
