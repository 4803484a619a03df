"""Plugins that use `post_aggregate`, each with a twin that gets the same result in another way.

A toolkit's test requires that both give one model, under each of its server optimisers.
"""

import torch

from fedsafe_plugins import Plugin, Review, Score, SkipRound, hookimpl


class RejectsSecond(Plugin):
    @hookimpl
    def post_aggregate(self, round):
        if round.number == 2:
            raise SkipRound("rejected")


class SkipsSecond(Plugin):
    @hookimpl
    def score_clients(self, round):
        if round.number == 2:
            raise SkipRound("skipped")


class BlamesSecond(Plugin):
    """From round 2 on it blames the client with the second id, whenever that is in the model."""

    @hookimpl
    def post_aggregate(self, round, changes, memory):
        culprit = memory.run.setdefault("culprit", changes.ids[1])
        return Review(
            {culprit: Score(0, "blamed")} if round.number > 1 and culprit in changes.ids else {}
        )


class ExcludesSecond(Plugin):
    @hookimpl
    def score_clients(self, round, changes):
        return {changes.ids[1]: Score(round.number == 1)}


class Halves(Plugin):
    """Repairs each model to half its size. It raises unless that is what clients get next."""

    @hookimpl
    def post_aggregate(self, state, memory):
        memory.run["repaired"] = {
            k: x / 2 if x.is_floating_point() else x for k, x in state.items()
        }
        return memory.run["repaired"]

    @hookimpl
    def score_clients(self, round, memory):
        if "repaired" in memory.run:
            torch.testing.assert_close(dict(round.global_state), memory.run["repaired"])


class Watches(Halves):
    """Accepts each model. It raises unless that is what clients get next."""

    @hookimpl
    def post_aggregate(self, state, memory):
        memory.run["repaired"] = {key: tensor.clone() for key, tensor in state.items()}


TWINS = {
    "accept": ([Watches()], []),
    "reject": ([RejectsSecond()], [SkipsSecond()]),
    "blame": ([BlamesSecond()], [ExcludesSecond()]),
}
REVIEWERS = {name: pair[0] for name, pair in TWINS.items()} | {"repair": [Halves()]}
