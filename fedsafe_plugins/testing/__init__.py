"""Conformance checks: what every defense must get right, whatever it detects."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from fedsafe_plugins.config.reading import ConfigSource
from fedsafe_plugins.testing.checks import CHECKS
from fedsafe_plugins.testing.trial import Clients, Trial

__all__ = ["Clients", "check_defense", "parametrize_with_checks"]


def check_defense(defense: ConfigSource, clients: Clients | None = None) -> None:
    """Run every check, and raise one AssertionError that names all that failed.

    `defense` is a `Plugin` instance, an installed name, or a mapping with `name` and options.
    `clients` train a small classifier, unless others are given.
    """
    trial = Trial(defense, clients)
    _ = trial.rounds  # if a plain run fails, that is all there is to say
    failures = {}
    for check in CHECKS:
        try:
            check(trial)
        except Exception as error:
            failures[check.__name__] = error
    if failures:
        lines = "".join(f"\n  {name}: {error}" for name, error in failures.items())
        first = next(iter(failures.values()))
        raise AssertionError(f"{trial.name} fails these checks:{lines}") from first


def parametrize_with_checks(
    defenses: Iterable[ConfigSource], clients: Clients | None = None
) -> Any:
    """A pytest decorator that makes one test of each defense and check.

    @parametrize_with_checks(["median", MyDefense(cut=2)])
    def test_conformance(check):
        check()
    """
    import pytest

    trials = [Trial(defense, clients) for defense in defenses]
    return pytest.mark.parametrize(
        "check",
        [
            pytest.param(partial(check, trial), id=f"{trial.name}-{check.__name__}")
            for trial in trials
            for check in CHECKS
        ],
    )
