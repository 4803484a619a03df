"""Checking what hooks return, so that a plugin's mistake is named and never reaches the model."""

import math
import reprlib
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real

from torch import Tensor

from fedsafe_hooks import Changes, Layout, PluginError, Review, Score, Scores, State
from fedsafe_plugins.engine.well_formed import first_non_finite
from fedsafe_plugins.models.state import cast_like


def checked_scores(name: str, scores: object) -> Scores:
    """The result of `score_clients`, or any other hook's scores."""
    if not isinstance(scores, Mapping):
        raise PluginError(f"{name} returned a {type(scores).__name__}, not scores by client id.")
    for id_, score in scores.items():
        if not _is_valid(score):
            raise PluginError(
                f"{name} gave client {id_!r} {score!r}. It must be a Score of plain numbers, "
                "none of them NaN, with a weight in [0, 1]."
            )
        if not isinstance(score.watched, bool):
            raise PluginError(
                f"{name} gave client {id_!r} watched={score.watched!r}. It must be True or False."
            )
        if not _are_signals(score.signals):
            raise PluginError(
                f"{name} gave client {id_!r} signals={reprlib.repr(score.signals)}. They must map "
                "names to plain numbers. Leave out a signal that has no value, or that is NaN."
            )
    return scores


def checked_blind_spots(name: str, result: object) -> list[str]:
    """The result of `start_run`."""
    if result is None:
        return []
    if isinstance(result, list | tuple) and all(isinstance(x, str) and x.strip() for x in result):
        return list(result)
    raise PluginError(
        f"{name}: start_run must return None, or its blind spots as a list of sentences. "
        f"It returned {reprlib.repr(result)}."
    )


def checked_transform(name: str, result: object, given: Changes) -> Changes:
    """The result of `pre_aggregate`."""
    if isinstance(result, Changes) and result.ids == given.ids and result.layout is given.layout:
        return result
    raise PluginError(f"{name}: pre_aggregate must return its changes, scaled or mixed.")


def checked_change(name: str, change: object, layout: Layout) -> Tensor:
    """The result of `aggregate`."""
    if isinstance(change, Tensor) and change.shape == (layout.size,) and change.sum().isfinite():
        return change.detach()
    raise PluginError(
        f"{name}: aggregate must return a vector of {layout.size} values, with no NaN or infinity."
    )


def checked_review(name: str, result: object, given: State) -> Review:
    """The result of `post_aggregate`. A repaired state gets the order and dtypes of the given."""
    review = result if isinstance(result, Review) else Review(state=result)  # type: ignore[arg-type]
    if any(score.weight not in (0, 1) for score in checked_scores(name, review.scores).values()):
        raise PluginError(f"{name}: in a Review, each weight is either 0, to blame, or 1.")
    state = review.state
    if state is None or state is given:
        return replace(review, state=None)
    if isinstance(state, Mapping) and state.keys() == given.keys():
        changed = {key: new for key, new in state.items() if new is not given[key]}
        if all(
            isinstance(new, Tensor) and new.shape == given[k].shape for k, new in changed.items()
        ):
            changed = cast_like({key: new.detach() for key, new in changed.items()}, given)
            if first_non_finite(changed) is None:
                return replace(review, state={**given, **changed})
    raise PluginError(
        f"{name}: post_aggregate must return None, a Review, or a state with the keys and shapes "
        "of the one that it was given, and with no NaN or infinity."
    )


def _is_valid(score: object) -> bool:
    if not isinstance(score, Score):
        return False
    numbers = [score.weight, *(x for x in (score.value, score.threshold) if x is not None)]
    return all(map(_is_number, numbers)) and 0 <= score.weight <= 1


def _are_signals(signals: object) -> bool:
    return isinstance(signals, (dict, Mapping)) and all(
        isinstance(name, str) and _is_number(value) for name, value in signals.items()
    )


def _is_number(value: object) -> bool:
    return isinstance(value, (float, int, Real)) and not math.isnan(value)
