"""Finding the one reply that a plugin fails on, so that it costs only its sender."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from fedsafe_hooks import Changes, ClientUpdate, Layout, NoUpdate, PluginError
from fedsafe_plugins.engine.well_formed import screen_form

# Each try judges the round again.
MAX_TRIES = 32
CRASHED = "a defense fails on its reply"

Replies = Sequence[ClientUpdate | NoUpdate]


def find_culprit(
    layout: Layout, replies: Replies, judge: Callable[[Replies], object]
) -> str | None:
    """The client without whose reply `judge` works. None if the fault is the plugin's alone.

    A reply is swapped for a copy of another, since a smaller round might never reach the plugin.
    """
    updates, _ = screen_form(layout, replies, lambda evidence: None)
    if len(updates) < 2:
        return None
    by_length = [updates[i] for i in Changes(layout, updates).norms.argsort(stable=True).tolist()]

    def works_without(rank: int) -> bool:
        id_ = by_length[rank].client_id
        twin = replace(by_length[rank - 1 if rank else 1], client_id=id_)
        try:
            judge([twin if reply.client_id == id_ else reply for reply in replies])
        except PluginError:
            return False
        return True

    # The shortest and the longest changes are the likeliest causes.
    ranks = sorted(range(len(updates)), key=lambda rank: min(rank, len(updates) - 1 - rank))
    found = next(filter(works_without, ranks[:MAX_TRIES]), None)
    if found is None or works_without(next(rank for rank in ranks[::-1] if rank != found)):
        return None
    return by_length[found].client_id
