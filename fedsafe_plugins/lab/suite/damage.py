"""The suite's one measure."""

from fedsafe_plugins.lab.attacks import Attack
from fedsafe_plugins.lab.detection import Measures
from fedsafe_plugins.lab.fingerprints import fingerprint

# Adding honest clients moves a score by a few points too, so less than this may not be the attack.
LEAST_DAMAGE = 5.0


def attack_damage(run: Measures, removed: Measures, attack: Attack) -> float:
    """The points of accuracy lost or of attack success gained, whichever is more.

    `removed` is the run without the attackers. A gain counts as 0, so it can't offset a loss.
    """
    goal = fingerprint(attack)
    gained = run["success"].get(goal, 0) - removed["success"].get(goal, 0)
    return 100 * max(removed["accuracy"] - run["accuracy"], gained, 0)


def honest_damage(run: Measures, undefended: Measures) -> float:
    """The points of accuracy that the worst-off site loses against having no defense."""
    losses = (plain - own for plain, own in zip(undefended["sites"], run["sites"], strict=True))
    return 100 * max(*losses, 0)
