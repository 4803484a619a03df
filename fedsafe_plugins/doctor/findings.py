"""What a check-up has found so far."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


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
