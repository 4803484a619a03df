"""What honest clients answer in one round of a simulation."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property

import joblib

from fedsafe_hooks import ClientUpdate, State, Training, Values
from fedsafe_plugins.hosting.client import record_evidence
from fedsafe_plugins.lab.federation import Federation
from fedsafe_plugins.lab.tasks import Examples
from fedsafe_plugins.lab.training import READING_BATCH, Step

REMEMBERED_VALUES = 50_000_000


@dataclass(frozen=True)
class RoundClients:
    """The clients of a round. `earlier` holds the last global states, with the newest last."""

    federation: Federation
    round: int
    state: State
    instructions: Values
    earlier: Sequence[State] = ()

    def train(
        self, client: int, corrupt: Examples | None = None, step: Step | None = None
    ) -> ClientUpdate:
        """A client's update from its own data, or from `corrupt`."""
        federation, remembered = self.federation, self.federation.trained
        examples = corrupt or federation.examples(client)
        late = min(federation.setting.site(client).late, len(self.earlier))
        start = self.earlier[-late] if late else self.state
        # Runs that exclude the same clients pass through the same states, and share this work.
        key = (self._fingerprint, client, corrupt and joblib.hash([t.numpy() for t in corrupt]))
        shared = not (late or step)
        recording = self.instructions and record_evidence(
            self.instructions, self.training(examples)
        )
        with recording or nullcontext({}) as evidence:
            known = remembered.pop(key, None) if shared else None
            state = known or federation.train(start, examples, self.round, client, step)
        if shared:
            remembered[key] = state
        while (
            len(remembered) * sum(tensor.numel() for tensor in state.values()) > REMEMBERED_VALUES
        ):
            del remembered[next(iter(remembered))]
        return ClientUpdate(str(client), state, len(examples[1]), evidence)

    def training(self, examples: Examples) -> Training:
        """What a defense's client-side hooks get to see."""
        batches = list(zip(*(part.split(READING_BATCH) for part in examples), strict=True))
        return Training(self.federation.load(self.state), batches)

    @cached_property
    def _fingerprint(self) -> object:
        state = joblib.hash([tensor.numpy() for tensor in self.state.values()])
        return self.round, state
