"""Monitor mode never stops a run that would have worked without it."""

from collections.abc import Iterator
from contextlib import contextmanager

from fedsafe_hooks import FedSafeError
from fedsafe_plugins.audit.log import logger
from fedsafe_plugins.config.model import Config


@contextmanager
def tolerated(config: Config, always: bool = False) -> Iterator[None]:
    """In monitor mode, or `always`, log the guard's error and go on after the block."""
    try:
        yield
    except FedSafeError as error:
        if config.enforcing and not always:
            raise
        logger.error("fedsafe: the run goes on in spite of this. %s", error)
