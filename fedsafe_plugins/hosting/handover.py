"""From a round's outcome to the replies that a toolkit's own aggregation is given."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median_low

from fedsafe_hooks import Outcome, State
from fedsafe_plugins.engine.guard import Guard
from fedsafe_plugins.engine.reply_forms import as_sent
from fedsafe_plugins.engine.screening import capped_counts
from fedsafe_plugins.hosting.metrics import sanitize_metrics
from fedsafe_plugins.hosting.replies import Handover, Mean, Reply, Survivors
from fedsafe_plugins.models.state import cast_like


def hand_over(
    outcome: Outcome, kept: list[Reply], replies: list[Reply], sent: State, guard: Guard
) -> Handover:
    """Their mean or, if the toolkit has its own rule, the `kept` replies among all that came."""
    # As in a plain run, a tensor that all clients keep to themselves drops out of the model.
    shared = {k: old for k, old in sent.items() if any(k in x.state for x in kept)}
    if not (guard.host.own_rule or guard.host.central_dp):
        return Mean(cast_like(outcome.state, shared), kept, outcome)
    form = guard.config.clients_send
    updates = {update.client_id: update for update in outcome.survivors}
    kept = [
        replace(
            x,
            state=cast_like({**x.state, **as_sent(u.state, sent, form)}, shared),
            count=_whole(u.num_examples),
        )
        for x in kept
        for u in [updates[x.id]]
    ]
    if guard.host.central_dp:
        # The noise assumes that every sampled client counts. So a dropped reply becomes a zero
        # update, which any client might have sent.
        zero = replace(
            kept[0],
            state=as_sent(shared, shared, form),
            count=median_low(x.count for x in kept),
        )
        by_id = {reply.id: reply for reply in kept}
        kept = [
            by_id.get(x.id) or replace(zero, id=x.id, native=x.native, side_state={})
            for x in replies
        ]
    return Survivors(kept, outcome)


def with_sane_metrics(replies: Sequence[Reply], ratio: float | None, same: bool) -> list[Reply]:
    """The replies with capped counts, and metrics that the toolkit can average."""
    counts = capped_counts([x.count or 1 for x in replies], ratio)
    metrics = sanitize_metrics([x.metrics for x in replies], same)
    return [
        replace(reply, count=_whole(count), metrics=sane)
        for reply, count, sane in zip(replies, counts, metrics, strict=True)
    ]


def _whole(count: float) -> float:
    return int(count) if count % 1 == 0 else count
