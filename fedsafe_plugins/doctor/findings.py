"""What a check-up has found so far."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from fedsafe_plugins.audit.log import logger


@dataclass
class Findings:
    """Sentences for the operator. Only a problem makes the check-up fail."""

    facts: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Note a refusal, which has one problem a line, and go on after the block."""
        from fedsafe_hooks import FedSafeError  # It needs torch, which may be what is missing.

        try:
            yield
        except FedSafeError as error:
            self.problems += str(error).splitlines()


@contextmanager
def listening(findings: Findings) -> Iterator[None]:
    """Take what defenses log and warn of, such as the layer that they chose, as findings."""

    def take(record: logging.LogRecord) -> bool:
        lines = findings.facts if record.levelno < logging.WARNING else findings.warnings
        lines.append(record.getMessage().removeprefix("fedsafe: "))
        return False

    logger.addFilter(take)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            yield
    finally:
        logger.removeFilter(take)
    findings.warnings += [str(warning.message) for warning in caught]
