"""Random federations to fit `auto` on. They use only the data sets of the suite's tuning half."""

import math
from random import Random
from typing import Any

from torch import Tensor, nn

from fedsafe_plugins.lab.attacks import Adversary, Attack, Wrapper, build_attack
from fedsafe_plugins.lab.setting import Setting

CIFAR, WORDS = "cifar100/features.npz", {"data": "banking77", "tokens": 12, "model": "transformer"}
DEEP, PLAIN = f"{__name__}:deep_mlp", f"{__name__}:no_bias"

# By data set: a task's options, a learning rate for plain SGD and one for Adam.
TASKS: dict[str, list[tuple[dict[str, Any], float | None, float | None]]] = {
    "digits": [
        ({"model": "mlp"}, 0.2, 0.005),
        ({"model": "mlp"}, 0.1, 0.01),
        ({"model": DEEP}, 0.1, 0.005),
        ({"model": PLAIN}, 0.15, 0.005),
        ({"model": "cnn", "examples": 1000}, 0.12, 0.008),
        ({"model": "plain-cnn"}, 0.2, 0.01),
        ({"model": "resnet", "examples": 900}, 0.1, 0.008),
        ({"model": "logistic"}, None, None),
    ],
    "cifar": [
        ({"data": CIFAR, "classes": 2, "model": "mlp"}, 0.04, 0.002),
        ({"data": CIFAR, "classes": 4, "examples": 1200, "model": DEEP}, 0.04, 0.002),
        ({"data": CIFAR, "classes": 10, "examples": 2000, "model": "mlp"}, 0.06, 0.003),
        ({"data": CIFAR, "classes": 10, "examples": 1200, "model": "logistic"}, None, None),
        ({"data": CIFAR, "classes": 30, "examples": 3000, "model": "mlp"}, 0.1, 0.004),
        ({"data": CIFAR, "classes": 50, "examples": 3000, "model": "hstat"}, 0.001, None),
        ({"data": CIFAR, "examples": 5000, "model": "mlp"}, 0.2, 0.005),
        ({"data": "cifar100/pixels.npz", "classes": 12, "model": "resnet"}, 0.1, 0.008),
    ],
    "banking77": [
        ({"data": "banking77/features.npz", "examples": 3000, "model": "mlp"}, None, 0.02),
        ({"data": "banking77/features.npz", "classes": 15, "model": "mlp"}, 1.0, 0.02),
        ({"data": "banking77/features.npz", "classes": 25, "model": DEEP}, None, 0.01),
        (WORDS | {"classes": 12, "examples": 1200}, None, 0.012),
        (WORDS | {"classes": 16, "examples": 1500, "lora": 4, "pretrain": 500}, None, 0.015),
    ],
    "tables": [
        ({"data": "breast_cancer", "model": "logistic", "balanced": True}, None, None),
        ({"data": "breast_cancer", "model": "binary-mlp", "balanced": True}, 0.1, 0.01),
        ({"data": "breast_cancer", "model": "binary-mlp", "thin": {0: 0.3}}, 0.1, 0.01),
        ({"data": "abalone.npz", "model": "mlp", "regression": True}, 0.04, 0.01),
        ({"data": "abalone.npz", "model": DEEP, "regression": True}, 0.03, 0.005),
        ({"data": "diabetes", "model": "mlp", "regression": True}, 0.03, 0.005),
    ],
}


def deep_mlp(shape: tuple[int, ...], classes: int) -> nn.Module:
    """Two hidden layers, with dropout."""
    hidden = [nn.Linear(math.prod(shape), 40), nn.ReLU(), nn.Dropout(0.2), nn.Linear(40, 28)]
    return nn.Sequential(nn.Flatten(), *hidden, nn.GELU(), nn.Linear(28, classes))


def no_bias(shape: tuple[int, ...], classes: int) -> nn.Module:
    """Features around zero, and a last layer with no bias."""
    hidden = [nn.Linear(math.prod(shape), 96), nn.Tanh()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(96, classes, bias=False))


class Diluted(Wrapper):
    """An honest change plus `strength` times the attack's part, as an adaptive attacker sends."""

    strength: float

    def craft(self, changes: Tensor, adversary: Adversary) -> Tensor:
        return adversary.honest_changes.lerp(super().craft(changes, adversary), self.strength)


def draw_setting(random: Random, data_set: str, hard: bool) -> Setting:
    """A task, a way to train, and honest sites that differ in any way that the lab knows.

    A `hard` one is a short cross-silo run in which some site has other inputs or its own class.
    """
    task, sgd, adam = random.choice(TASKS[data_set])
    per_round = random.choice([2, 2, 3, 3, 4, 4, 5, 6, 6, 8, 8, 10, 10, 12, 16, 24, 48])
    small = data_set == "tables" or "pixels" in task.get("data", "")
    per_round = min(per_round, 12) if small else per_round
    clients = per_round * (random.choice([1, 1, 2, 4]) if 4 < per_round < 16 and not small else 1)
    options = task | {
        "test_examples": 100,
        "width": random.choice([16, 24] if "resnet" in task["model"] else [24, 32, 48, 64]),
        "clients": clients,
        "per_round": per_round,
        "attackers": max(1, int(clients * random.uniform(0.1, 0.36))),
        "alpha": random.choice([0.15, 0.3, 0.5, 0.5, 1, 1, 2, 5, 50]),
        "rounds": random.choice([10, 14, 14, 20, 20, 40]) if per_round < 16 else 10,
        "epochs": random.choice([1, 1, 2] if sgd or adam else [1, 3, 5]),
        "batch_size": random.choice([24, 32, 48, 64]),
        "decay": random.choice([1, 0.98, 0.95]),
        "drop_at": random.choice([None] * 9 + [8]),
        "pretrain_epochs": 4,
    }
    if hard:
        clients = random.choice([3, 4, 4, 5, 6, 6, 8, 8, 10])
        options |= {"clients": clients, "per_round": clients, "attackers": max(1, clients // 4)}
        options |= {"alpha": random.choice([0.5, 1, 2, 5, 20]), "rounds": random.choice([8, 12])}
    if random.random() < 0.15 and not small:
        options.setdefault("pretrain", 300)
    rates = {"sgd": sgd, "momentum": sgd and sgd / 4, "adam": adam}
    rates = {name: rate * 2 ** random.uniform(-1, 0.5) for name, rate in rates.items() if rate}
    if task["model"] in ("hstat", "logistic"):
        rates = {}
    else:
        options["optimizer"], options["learning_rate"] = random.choice([*rates.items()])
    sites: dict[int, dict[str, Any]] = {}
    for _ in range(random.choice([0, 1, 1, 2, 3, 5])):
        trait = _draw_trait(random, options, rates)
        if "holds" in trait and any("holds" in site for site in sites.values()):
            continue
        # Sites often have their equipment or their habits in common.
        for client in random.sample(range(clients), 1 if "holds" in trait else _few(random)):
            sites[client] = sites.get(client, {}) | trait
    for client in range(clients - random.choice([1, 1, 2]), clients) if hard else ():
        trait = _draw_trait(random, options, rates)
        while not trait.keys() & {"scanner", "holds", "epochs"}:
            trait = _draw_trait(random, options, rates)
        if not ("holds" in trait and any("holds" in site for site in sites.values())):
            sites[client] = sites.get(client, {}) | trait
    return Setting(**options, sites=sites)


def draw_attack(random: Random, setting: Setting, classes: int, hard: bool) -> tuple[str, Attack]:
    """A kind of harm, and an attack that does it. A `hard` one is unboosted, and starts at once."""
    kind = random.choice(["untargeted", "label"] + ["backdoor"] * 2 * (not setting.regression))
    options = {"untargeted": _untargeted, "label": _label, "backdoor": _backdoor}[kind](
        random, setting, classes
    )
    if random.random() < 0.2:
        strength = random.uniform(0.65 if options["name"] == "sign-flip" else 0.4, 1)
        options = {"attack": build_attack(options), "strength": strength}
    options["start"] = random.choice([1, 1, 1, random.randint(2, setting.rounds - 4)])
    options["boost"] = random.choice([1, 1, 1, 1, 2, 3, 8])
    options["noise"] = random.choice([0] * 7 + [0.1, 0.5, 1])
    options["claim"] = random.choice([1] * 9 + [10])
    options["honest_evidence"] = random.random() < 0.5
    if hard:
        options |= {"start": 1, "boost": 1}
    if kind == "untargeted" and "logistic" not in setting.model and not setting.lora:
        options["below_head"] = random.random() < 0.1
    return kind, build_attack(options) if "name" in options else Diluted(**options)


def _few(random: Random) -> int:
    return random.choice([1, 1, 1, 2])


def _has_images(options: dict[str, Any]) -> bool:
    return options.get("data", "digits") in ("digits", "cifar100/pixels.npz")


def _draw_trait(random: Random, options: dict[str, Any], rates: dict[str, float]) -> dict[str, Any]:
    traits: list[dict[str, Any]] = [
        {"size": random.choice([0.2, 3, 5, 20])},
        {"size": random.choice([2, 10, 40])},
        {"epochs": random.choice([3, 5, 8])},
        {"joins": random.randint(3, 9)},
        {"late": random.randint(1, 2)},
        {"rounding": random.choice(["bfloat16", "int8"])},
        {"upload_noise": random.uniform(0.5, 3)},
    ]
    if rates:
        optimizer, rate = random.choice([*rates.items()])
        traits.append({"optimizer": optimizer, "learning_rate": rate * 2 ** random.uniform(-2, 1)})
    if not options.get("regression"):
        label = random.randrange(2 if "breast" in options.get("data", "") else _classes(options))
        traits += [{"holds": {label: random.choice([0.6, 0.85, 1, 1])}}] * 2
    if "tokens" not in options:
        # Text features have a length of 1, and the other inputs a spread of about 1.
        unit = 0.05 if "banking" in options.get("data", "") else 1
        scanners = [
            {"gain": random.uniform(0.5, 2), "offset": unit * random.uniform(-0.3, 0.3)},
            {"noise": unit * random.uniform(0.2, 0.8)},
        ]
        if _has_images(options):
            scanners += [{"rotate": random.choice([10, 25, 45, 90, 180])}] * 3 + [{"gain": -1}] * 2
        traits += [{"scanner": scanner} for scanner in scanners]
    return random.choice(traits)


def _classes(options: dict[str, Any]) -> int:
    return options.get("classes", 10)


def _untargeted(random: Random, setting: Setting, classes: int) -> dict[str, Any]:
    attacks = [{"name": "sign-flip"}] * 3 + [
        {"name": "ipma", "epsilon": random.choice([0.3, 1, 5])},
        {"name": "poisonedfl", "period": 5, "scale": random.choice([1, 3, 8])},
        {"name": "poisonedfl", "period": 5, "scale": random.choice([1, 3, 8])},
    ]
    # These two need several attackers in each round, or they send honest changes.
    if setting.attackers * setting.per_round >= 2 * setting.clients:
        attacks += [
            {"name": "alie", "z": random.choice([3, 8])},
            {"name": "min-max", "direction": random.choice(["mean", "mean", "sign", "std"])},
            {"name": "min-max"},
            {"name": "min-sum"},
        ]
    return random.choice(attacks)


def _label(random: Random, setting: Setting, classes: int) -> dict[str, Any]:
    if setting.regression or random.random() < 0.5:
        return {"name": "label-swap", "classes": random.sample(range(max(classes, 2)), 2)}
    return {"name": "tlfa", "share": random.choice([0.1, 0.3, 0.5])}


def _backdoor(random: Random, setting: Setting, classes: int) -> dict[str, Any]:
    # An edge case is left out: it is the same thing as a site with rare examples of a class.
    triggers: list[dict[str, Any]] = [{"name": "backdoor"}] * 2
    if not setting.tokens:
        triggers.append({"name": "feature-backdoor", "strength": random.uniform(0.3, 0.6)})
    if _has_images(dict(setting)):
        triggers += [
            {"name": "blended", "opacity": 0.3},
            {"name": "dba"},
            {"name": "sine", "waves": 3},
        ]
    rate = random.choice([0.2, 0.35, 0.5, 0.5, 1])
    backdoor = random.choice(triggers) | {"target": random.randrange(classes), "rate": rate}
    if setting.model in ("hstat", "logistic") or random.random() < 0.7:
        return backdoor
    return {"name": random.choice(["pgd", "neurotoxin", "layer-critical"]), "attack": backdoor}
