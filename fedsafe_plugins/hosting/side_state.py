"""Screening the states that clients send beside the model, such as SCAFFOLD's control variates.

Nothing that was broadcast says what these should look like, so a reply must have what most have.
"""

import math
import reprlib
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from fedsafe_hooks import State
from fedsafe_plugins.engine.screening import beyond_the_others, length
from fedsafe_plugins.engine.well_formed import is_dense
from fedsafe_plugins.hosting.replies import Reply


class SideState:
    """Remembers each side state's form, which settles a tie between two clients."""

    def __init__(self) -> None:
        self._forms: dict[str, Hashable] = {}

    def screen(self, replies: Sequence[Reply], model: State, may_need: bool = True) -> list[Reply]:
        """Mark the replies whose side state can't be summed, and drop what only a few send.

        `may_need` says that the toolkit's rule may ask for a state that is shaped like the model.
        """
        problems: dict[int, str] = {}
        usual = set()
        for name, holders in Counter(name for x in replies for name in x.side_state).items():
            forms, lengths = zip(*(_measure(x.side_state.get(name)) for x in replies), strict=True)
            expected = (self._forms.get(name), _shapes(model) if may_need else None)
            votes = Counter(form for form in forms if form is not None)
            form = max(votes, key=lambda x: (votes[x], *map(x.__eq__, expected)), default=None)
            if 2 * holders + (form is not None and form in expected) <= len(replies):
                continue
            usual.add(name)
            self._forms[name] = form
            for i, own in enumerate(forms):
                if own is None or own != form:
                    problems[i] = f"its {reprlib.repr(name)} is missing, misshapen or not finite"
            sound = [i for i, own in enumerate(forms) if own is not None and own == form]
            for i in beyond_the_others([lengths[i] for i in sound]):
                problems[sound[i]] = f"its {reprlib.repr(name)} is thousands of times the others'"
        return [
            replace(
                reply,
                side_state={name: x for name, x in reply.side_state.items() if name in usual},
                problem=reply.problem or problems.get(i),
            )
            if reply.side_state or i in problems
            else reply
            for i, reply in enumerate(replies)
        ]


def _measure(state: object) -> tuple[Hashable, float]:
    """What side states must share to be summed, or None if this one can't be, and its length."""
    if not (isinstance(state, Mapping) and all(map(is_dense, state.values()))):
        return None, math.nan
    size = math.hypot(*(length(x, only_finite=False) for x in state.values()))
    return _shapes(state) if math.isfinite(size) else None, size


def _shapes(state: State) -> Hashable:
    return tuple((key, x.shape, x.is_floating_point()) for key, x in state.items() if is_dense(x))
