"""Errors for the quick commands, without the cost of importing torch when there are none."""


def refusal(message: str) -> Exception:
    """A `FedSafeError`, whose package loads torch."""
    from fedsafe_hooks import FedSafeError

    return FedSafeError(message)
