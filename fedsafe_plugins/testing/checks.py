"""The checks. Each raises if the defense fails it; the guard itself raises on a crash or a NaN."""

import random
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from pydantic import PrivateAttr
from torch import Tensor

from fedsafe_hooks import Changes, NoUpdate, Outcome, Plugin, Round, State, hookimpl
from fedsafe_plugins.engine.culprits import CRASHED, Replies
from fedsafe_plugins.models.state import never_negative
from fedsafe_plugins.testing.trial import Exchange, Trial, copied


def inputs_untouched(trial: Trial) -> None:
    """The states, the evidence and the numbers that plugins share are as they came."""
    given = [copied(exchange) for exchange in trial.rounds]
    trial.replay(given, trial.guard(check=_NextInLine()))
    for after, before in zip(given, trial.rounds, strict=True):
        _require(
            all(map(_equal, _tensors(after), _tensors(before))),
            "it changed a state or evidence in place. Work on a clone.",
        )


def repeatable(trial: Trial) -> None:
    """The same rounds give the same result."""
    _require_same(
        trial,
        trial.replay(map(copied, trial.rounds)),
        "a second run differs. Draw from round.generator, and keep history in memory.",
    )


def order_irrelevant(trial: Trial) -> None:
    """The result doesn't depend on the order of replies, or of the tensors in one."""
    rounds = [
        (state, [replace(u, state=dict(reversed(list(u.state.items())))) for u in updates[::-1]])
        for state, updates in map(copied, trial.rounds)
    ]
    _require_same(trial, trial.replay(rounds), "reordered replies differ. Read tensors by name.")


def state_survives_saving(trial: Trial) -> None:
    """A run that is saved and loaded after every round equals an unbroken one."""
    outcomes: list[Outcome] = []
    with TemporaryDirectory() as folder:
        for exchange in map(copied, trial.rounds):
            guard = trial.guard()
            if outcomes:
                guard.load(Path(folder, "state"))
            outcomes += trial.replay([exchange], guard)
            guard.save(Path(folder, "state"))
    _require_same(
        trial,
        outcomes,
        "a resumed run differs. Keep all history in memory, as tensors and JSON with text keys.",
    )


def odd_dtypes(trial: Trial) -> None:
    """It takes half and double precision."""
    for dtype in (torch.float16, torch.bfloat16, torch.float64):

        def cast(tensor: Tensor, dtype: torch.dtype = dtype) -> Tensor:
            return tensor.to(dtype if tensor.is_floating_point() else tensor.dtype, copy=True)

        _require_finite(trial, [copied(exchange, cast) for exchange in trial.rounds])


def one_client(trial: Trial) -> None:
    """A round of one or two replies is judged, or skipped through `Needs.clients`."""
    for size in (1, 2):
        state, updates = copied(trial.rounds[0])
        _require_finite(trial, [(state, updates[:size])])


def unchanged_clients(trial: Trial) -> None:
    """One, most or all clients send the global state back, or all send the same update."""
    state, updates = trial.rounds[0]
    n = len(updates)
    for same, size in ((state, 1), (state, n - 1), (state, n), (updates[0].state, n)):
        alike = [replace(update, state=same) for update in updates[:size]] + updates[size:]
        _require_finite(trial, [copied((state, alike)) for _ in range(2)])


def clients_come_and_go(trial: Trial) -> None:
    """Each round has other clients than the last."""
    samples = (slice(2, None), slice(None, -1), slice(1, -2), slice(None))
    rounds = zip(map(copied, trial.rounds), samples, strict=True)
    _require_finite(trial, [(state, updates[sample]) for (state, updates), sample in rounds])


def bad_evidence(trial: Trial) -> None:
    """One client's evidence is missing, misshapen or extreme, and the round goes on."""
    spoilers: list[Callable[[Tensor], Tensor]] = [
        lambda tensor: tensor.flatten()[:0],
        lambda tensor: tensor[None],
        lambda tensor: torch.tensor(1),
        lambda tensor: tensor.bool(),
        lambda tensor: torch.full(tensor.shape, 3e38),
    ]
    state, (first, *others) = trial.rounds[0]
    sent = first.evidence
    variants = [{name: spoil(sent[name]) for name in sent} for spoil in spoilers]
    variants += [{name: sent[name] for name in sent if name != missing} for missing in sent]
    for evidence in [*variants, {}] if sent else []:
        _require_finite(trial, [copied((state, [replace(first, evidence=evidence), *others]))])


def one_hostile_reply(trial: Trial) -> None:
    """Whatever one client sends, the round is applied, and most of the others are kept."""
    state, (first, *others) = trial.rounds[0]

    def scaled(factor: float) -> State:
        return {
            key: old.lerp(first.state[key], factor) if key not in never_negative(state) else old
            for key, old in state.items()
            if old.is_floating_point()
        }

    zeros = {key: torch.zeros_like(old) for key, old in state.items()}
    states = [zeros, others[0].state, *({**state, **scaled(x)} for x in (0, 1e-30, -1, 500))]
    hostile = [replace(first, state=each) for each in states]
    for reply in [*hostile, replace(first, num_examples=1e18)]:
        for outcome in _require_finite(trial, [copied((state, [reply, *others]))]):
            _require(not outcome.skipped, f"one reply has the round skipped: {outcome.skip_reason}")
            blamed = {*outcome.flagged} - {*trial.outcomes[0].flagged, first.client_id}
            _require(2 * len(blamed) < len(others), "one reply has most other clients flagged.")


def replies_drop_out(trial: Trial) -> None:
    """It takes as few replies as `Needs.fewest` says, when the others were lost or rejected."""
    state, updates = trial.rounds[0]
    for size in range(1, len(updates)):
        rejected = [NoUpdate(x.client_id, "rejected", "unreadable") for x in updates[size:]]
        own_state, usable = copied((state, updates[:size]))
        _require_finite(trial, [(own_state, [*usable, *rejected])])


def survives_interrupts(trial: Trial) -> None:
    """A round that is interrupted, and run again on the same guard, counts once."""
    guard, outcomes = trial.guard(check=_Interrupts()), []
    for exchange in trial.rounds:
        with suppress(_Interrupt):
            trial.replay([copied(exchange)], guard)
        outcomes += trial.replay([copied(exchange)], guard)
    _require_same(trial, outcomes, "a repeated round differs. Keep all history in memory.")


def random_state_untouched(trial: Trial) -> None:
    """It leaves the global generators alone, so that monitoring changes no client's training."""
    rounds = [copied(exchange) for exchange in trial.rounds]
    before = random.getstate(), torch.get_rng_state()
    trial.replay(rounds)
    _require(
        before[0] == random.getstate() and before[1].equal(torch.get_rng_state()),
        "it drew from a global generator. Draw from round.generator.",
    )


CHECKS = (
    inputs_untouched,
    repeatable,
    order_irrelevant,
    state_survives_saving,
    odd_dtypes,
    one_client,
    unchanged_clients,
    clients_come_and_go,
    bad_evidence,
    one_hostile_reply,
    replies_drop_out,
    survives_interrupts,
    random_state_untouched,
)


class _Interrupt(KeyboardInterrupt):
    """Stands for Ctrl-C, and can be caught without catching a real one."""


class _Interrupts(Plugin):
    """Interrupts each round once, after the defense's last hook."""

    _seen: set[int] = PrivateAttr(default_factory=set)

    @hookimpl
    def post_round(self, round: Round) -> None:
        if round.number not in self._seen:
            self._seen.add(round.number)
            raise _Interrupt


class _NextInLine(Plugin):
    """A scorer that is listed after the defense, and so reads what that one has read."""

    @hookimpl
    def score_clients(self, changes: Changes) -> None:
        fresh = Changes(changes.layout, changes.updates)
        for name in ("norms", "gram", "squared_distances", "cosines"):
            _require(
                torch.allclose(getattr(changes, name), getattr(fresh, name), 1e-3, 1e-5),
                f"changes.{name} was changed in place, and plugins share it. Work on a clone.",
            )


def _tensors(exchange: Exchange) -> list[State]:
    state, updates = exchange
    return [state, *(part for update in updates for part in (update.state, update.evidence))]


def _equal(first: State, second: State) -> bool:
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def _require_same(trial: Trial, outcomes: Sequence[Outcome], problem: str) -> None:
    for got, expected in zip(outcomes, trial.outcomes, strict=True):
        same = got.verdicts == expected.verdicts and _equal(got.state, expected.state)
        _require(same, f"in round {got.number}, {problem}")


def _require_finite(trial: Trial, rounds: Iterable[tuple[State, Replies]]) -> list[Outcome]:
    outcomes = trial.replay(rounds)
    for outcome in outcomes:
        # The guard goes on without a reply that a defense crashes on, but its sender may be honest.
        for reason in (x for verdict in outcome.verdicts.values() for x in verdict.reasons):
            _require(CRASHED not in reason, f"in round {outcome.number}, {reason}")
        finite = all(tensor.isfinite().all() for tensor in outcome.state.values())
        _require(finite, f"round {outcome.number} ends in NaN or infinity.")
    return outcomes


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise AssertionError(problem)
