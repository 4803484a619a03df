"""What honest clients answer in one round of a simulation."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property

import joblib

from fedsafe_hooks import ClientUpdate, Evidence, State, Training, Values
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
        federation = self.federation
        examples = corrupt or federation.examples(client)
        late = min(federation.setting.site(client).late, len(self.earlier))
        start = self.earlier[-late] if late else self.state
        evidence: Evidence = {}
        if self.instructions or step or late:
            training = self.training(examples, start)
            with record_evidence(self.instructions, training) as evidence:
                state = federation.train(start, examples, self.round, client, step, training.model)
        else:
            state = self._shared_training(client, examples, corrupt is not None)
        return ClientUpdate(federation.ids[client], state, len(examples[1]), evidence)

    def training(self, examples: Examples, state: State | None = None) -> Training:
        """What client-side hooks and attackers get: copies, since other runs share the rest."""
        batches = list(zip(*(part.clone().split(READING_BATCH) for part in examples), strict=True))
        return Training(deepcopy(self.federation.load(state or self.state)), batches)

    def _shared_training(self, client: int, examples: Examples, corrupt: bool) -> State:
        """Runs that exclude the same clients pass through the same states, and share this work."""
        known = self.federation.trained
        key = (self._fingerprint, client, corrupt and joblib.hash([x.numpy() for x in examples]))
        state = known.pop(key, None) or self.federation.train(
            self.state, examples, self.round, client
        )
        known[key] = state
        while len(known) * sum(tensor.numel() for tensor in state.values()) > REMEMBERED_VALUES:
            del known[next(iter(known))]
        return {name: tensor.clone() for name, tensor in state.items()}

    @cached_property
    def _fingerprint(self) -> object:
        state = joblib.hash([tensor.numpy() for tensor in self.state.values()])
        return self.round, state
