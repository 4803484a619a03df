from pathlib import Path

import numpy as np
import pytest
import torch

from fedsafe_plugins import Guard
from fedsafe_plugins.lab.attacks.targeted import (
    Backdoor,
    DistributedBackdoor,
    EdgeCaseBackdoor,
    FeatureBackdoor,
    LabelFlip,
    ModelReplacement,
)
from fedsafe_plugins.lab.attacks.untargeted import (
    InnerProduct,
    LittleIsEnough,
    MinMax,
    Overshoot,
    SignFlip,
)
from fedsafe_plugins.lab.federation import Federation, Setting
from fedsafe_plugins.lab.simulation import RoundClients, simulate
from fedsafe_plugins.lab.tasks import Data, load_task

DIGITS = load_task(Data(), Path())


@pytest.mark.parametrize(
    ("attack", "expected"),
    [
        (SignFlip(), [-1, 0]),
        (InnerProduct(epsilon=2), [-4, 0]),
        (Overshoot(length=10), [11, 0]),
        (LittleIsEnough(z=2), [2 + 2 * 2**0.5, 0]),
        (MinMax(), [1, 0]),
        (ModelReplacement(), [5, 0]),
    ],
)
def test_crafted_changes_by_hand(attack, expected):
    crafted = attack.craft(torch.tensor([[1.0, 0], [3, 0]]), per_round=10)
    assert crafted[0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("direction", ["mean", "sign", "std"])
def test_min_max_meets_its_bound_exactly(direction):
    changes = torch.randn(5, 50, generator=torch.Generator().manual_seed(0)) + 1
    crafted = MinMax(direction=direction).craft(changes, per_round=16)
    torch.testing.assert_close(torch.cdist(crafted, changes).max(), torch.pdist(changes).max())


def test_a_label_flip_moves_only_its_source_classes():
    _, labels = LabelFlip(share=0.2).poison((None, torch.arange(10)), DIGITS, 0, None)
    assert labels.tolist() == [5, 6, 2, 3, 4, 5, 6, 7, 8, 9]
    assert set(LabelFlip(share=0.2).goal(DIGITS)[1].tolist()) == {5, 6}


def test_the_distributed_trigger_is_the_union_of_four_parts():
    parts, whole = (
        DistributedBackdoor().stamp(np.zeros((4, 32, 32, 3), np.uint8), test) > 0
        for test in (False, True)
    )
    assert all(part.any() for part in parts)
    np.testing.assert_array_equal(parts.sum(axis=0), whole[0])


@pytest.mark.parametrize("attack", [Backdoor(), EdgeCaseBackdoor(), FeatureBackdoor()])
def test_backdoor_accuracy_is_over_all_other_classes(attack):
    inputs, labels = attack.goal(DIGITS)
    assert len(inputs) == (DIGITS.test[1] != attack.target).sum()
    assert (labels == attack.target).all()
    torch.testing.assert_close(DIGITS.test, load_task.__wrapped__(Data(), Path()).test)


def test_evasions_do_what_they_say():
    federation = Federation(
        Setting(clients=8, per_round=8, attackers=2, width=8, epochs=1), DIGITS, 0
    )
    state = federation.initial_state
    clients = RoundClients(federation, 1, state, Guard.from_config("fedrace").instructions(state))
    honest = clients.train(0)
    [(update, poisoned)] = clients.attack([0], Backdoor(below_head=True, claim=5))
    assert poisoned
    assert update.num_examples == 5 * honest.num_examples
    torch.testing.assert_close(update.evidence, honest.evidence)
    torch.testing.assert_close(update.state["task.weight"], honest.state["task.weight"])
    assert not torch.equal(update.state["statistical.weight"], honest.state["statistical.weight"])
    # Alone, a Min-Max attacker has no room to move, and counts toward neither TPR nor FPR.
    [(_, poisoned)] = clients.attack([0], MinMax())
    assert not poisoned
    setting = Setting(clients=4, per_round=4, attackers=1, width=8, epochs=1, rounds=1)
    [(truth, _)] = simulate(Federation(setting, DIGITS, 0), Guard.from_config([]), MinMax())
    assert truth == {"1": False, "2": False, "3": False}
