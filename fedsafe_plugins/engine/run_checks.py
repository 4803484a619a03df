"""Refusing a run that begins from the wrong model, gets stuck, or ends with nothing to show."""

from fedsafe_hooks import ConfigError, FedSafeError, Layout
from fedsafe_plugins.config.model import Config
from fedsafe_plugins.engine.history import Progress
from fedsafe_plugins.engine.monitoring import tolerated
from fedsafe_plugins.engine.resume import fitted
from fedsafe_plugins.storage.model_files import read_model

# A short trial may well skip a few rounds.
MAX_STUCK_ROUNDS = 5


def check_start_from(config: Config, layout: Layout) -> None:
    """For a loop that never asked for its start."""
    if path := config.start_from:
        start = fitted(read_model(path), layout, path)
        if not all(start[key].allclose(layout.global_state[key]) for key in layout.keys):
            raise ConfigError(
                "start_from is set, and the loop began from another model. Before the first "
                "round, call state = guard.initial_state(state)."
            )


def check_not_stuck(config: Config, progress: Progress) -> None:
    """After each round."""
    if config.enforcing and progress.stuck_in_a_row >= MAX_STUCK_ROUNDS:
        raise FedSafeError(
            f"{progress.stuck_in_a_row} rounds in a row were skipped: {progress.last_skip}. "
            "Fix that, sample more clients per round, or list a defense that needs fewer."
        )


def check_end(config: Config, progress: Progress, toolkit: str) -> None:
    """At the end of the run."""
    skipped = progress.rounds - progress.applied
    if not progress.rounds:
        with tolerated(config):
            raise FedSafeError(
                f"The run ended with no round guarded: {toolkit} never aggregated through the "
                "guard. Attach it before training starts, and train for at least one round."
            )
    elif config.drill and not progress.drilled:
        raise FedSafeError(
            "The drill attacked nobody, so this run says nothing about the defense. Check its "
            "`clients` and its attack's `start`. Some attacks need two drilled clients."
        )
    elif config.enforcing and not progress.applied:
        raise FedSafeError(
            f"All {progress.rounds} rounds were skipped, so the model is untrained. "
            f"The last one: {progress.last_skip}."
        )
    elif config.enforcing and skipped > progress.applied and skipped >= MAX_STUCK_ROUNDS:
        raise FedSafeError(
            f"{skipped} of {progress.rounds} rounds were skipped, so the model is not trained as "
            f"planned. The last skipped one: {progress.last_skip}."
        )
