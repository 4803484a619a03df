"""Every hook that a plugin can implement.

A plugin subclasses `Plugin`, marks methods with `@hookimpl`, and names only the arguments that
it uses. Plugins run in the order of the config. A run goes like this:

    initial_state, start_run          once
    instruct_clients                  each round: before clients train
        record_training               on each client, around its training
    check_evidence                    during screening, for each reply that has evidence
    tamper                            in a drill, and only there
    score_clients                     on the screened updates, as sent
        answer_server                 on clients, if a hook calls `round.ask_clients`
    pre_aggregate, aggregate          on the survivors
        the toolkit's own server step
    post_aggregate                    on the model that is about to be broadcast
    post_round                        always, also after a skip

The hooks from `score_clients` to `post_aggregate` may raise `SkipRound`. Any other exception stops
the run under the plugin's name, unless one reply caused it: that reply is then rejected. In monitor
mode, and from an observer, it is only logged. No hook changes its inputs, except `memory`, which
is the plugin's own and the only place for what it carries from round to round.
"""

# mypy: disable-error-code="empty-body"

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager

import pluggy
from torch import Tensor

from fedsafe_hooks.changes import Changes
from fedsafe_hooks.context import Host, Memory, Round, Training
from fedsafe_hooks.replies import ClientUpdate, Evidence, State, Values
from fedsafe_hooks.results import Aggregate, Outcome, Review, Scores

hookspec = pluggy.HookspecMarker("fedsafe")
hookimpl = pluggy.HookimplMarker("fedsafe")


@hookspec
def initial_state(global_state: State) -> State | None:
    """Return the state that a fresh run must start from, or None to leave it alone."""


@hookspec
def start_run(round: Round, host: Host, memory: Memory) -> Sequence[str] | None:
    """Get ready, before this process's first round, which is not round 1 in a resumed run.

    Raise `ConfigError` if `round.global_state` holds nothing to inspect.

    Return the blind spots, if there are any: complete sentences, each naming something that this
    setup can't see and the setting that would close the gap. The log and the report show them.
    """


@hookspec
def instruct_clients(round: Round, memory: Memory) -> Values | None:
    """Return what `record_training` should get, or None to leave the clients alone.

    Every client reads it, attackers too: it holds no secrets.
    """


@hookspec
def check_evidence(round: Round, evidence: Evidence, memory: Memory) -> str | None:
    """Say what is malformed in one client's evidence, which costs that client its round.

    The values are finite tensors. Their names, shapes and meaning are the client's claims.
    """


@hookspec
def tamper(round: Round, changes: Changes, memory: Memory) -> list[ClientUpdate]:
    """Return the attacks to put in some clients' place. For the config's `drill` alone."""


@hookspec
def score_clients(round: Round, changes: Changes, memory: Memory) -> Scores | None:
    """Weigh clients from 0 (excluded) to 1 (trusted). None abstains.

    Every scorer sees the same `changes`. Their weights multiply; below 0.5 a client is flagged.
    """


@hookspec
def pre_aggregate(round: Round, changes: Changes, memory: Memory) -> Changes:
    """Transform the survivors with `changes.scaled` or `changes.mixed`, for the next plugin."""


@hookspec
def aggregate(
    round: Round, changes: Changes, weights: Tensor, memory: Memory
) -> Tensor | Aggregate:
    """Return the change to the global state: one vector, laid out like a row of `changes`.

    At most one listed plugin has this hook; without one the round takes the weighted mean.
    `weights` is examples x trust, summing to 1. A rule that doesn't name this argument can't
    weigh, so flagged clients are left out of its `changes`.
    """


@hookspec
def post_aggregate(
    round: Round,
    state: State,
    changes: Changes,
    weights: Tensor,
    aggregate_without: Callable[[Collection[str]], State | None],
    memory: Memory,
) -> State | Review | None:
    """See `state`, the model that is about to be broadcast, after the toolkit's server step.

    Return None to accept it, or a repaired state. To reject it, raise `SkipRound`: the model and
    the server's optimiser stay as they were. Or return a `Review` that blames some clients: the
    round is then aggregated again without them, and this hook sees the new model.

    `changes` and `weights` are the survivors'. `aggregate_without(ids)` is the model that the
    others would give before the server step, or None if they would give none.

    A step that runs the user's own aggregation code can't be taken back. There this hook also sees
    the aggregate before the step, so that a client whom it blames never reaches that code.
    """


@hookspec
def post_round(round: Round, outcome: Outcome, memory: Memory) -> None:
    """See how the round ended."""


@hookspec
def record_training(instructions: Values, training: Training) -> AbstractContextManager[Evidence]:
    """On a client: return a context that wraps training, and whose mapping is full at its end.

    A `@staticmethod`: a client has the plugin's code but none of its options.
    """


@hookspec
def answer_server(question: Values, training: Training) -> Evidence:
    """On a client: answer `round.ask_clients`, leaving the model as it was. A `@staticmethod`."""
