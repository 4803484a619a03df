from importlib.metadata import entry_points
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from fedsafe_plugins import ConfigError, Guard, Plugin, Score, hookimpl
from fedsafe_plugins.lab.attackers import Attackers
from fedsafe_plugins.lab.attacks import Adversary, Attack, build_attack
from fedsafe_plugins.lab.attacks.backdoors import (
    Backdoor,
    BlendedBackdoor,
    DistributedBackdoor,
    EdgeCaseBackdoor,
    FeatureBackdoor,
    ModelReplacement,
    SineBackdoor,
)
from fedsafe_plugins.lab.attacks.labels import LabelFlip, LabelSwap
from fedsafe_plugins.lab.attacks.untargeted import (
    FreeRider,
    InnerProduct,
    LittleIsEnough,
    MinMax,
    MinSum,
    Overshoot,
    PoisonedFL,
    SignFlip,
)
from fedsafe_plugins.lab.cell import Cell, run_cell
from fedsafe_plugins.lab.clients import RoundClients
from fedsafe_plugins.lab.federation import Federation
from fedsafe_plugins.lab.fingerprints import fingerprint
from fedsafe_plugins.lab.setting import Setting
from fedsafe_plugins.lab.simulation import simulate
from fedsafe_plugins.lab.tasks import Data, load_task

DIGITS = load_task(Data(), Path())
SMALL = {"model": "mlp", "width": 16, "clients": 5, "per_round": 5, "attackers": 2, "alpha": 5}
SMALL |= {"rounds": 3, "epochs": 1, "batch_size": 64, "learning_rate": 0.3}
PATCH = {"name": "backdoor", "rate": 1}


def adversary(weights=(0.0, 0), previous=(0.0, 0), round=1, memory=None):
    states = ({"w": torch.as_tensor(values)} for values in (weights, previous))
    return Adversary(round, *states, 10, {} if memory is None else memory, torch.Generator())


def rounds(attack, defenses=(), **changed):
    federation = Federation(Setting(**SMALL | changed), DIGITS, 0)
    return list(simulate(federation, Guard.from_config(list(defenses)), build_attack(attack)))


VIEW = Mock(task=DIGITS)


def sent(attack, **changed):
    """The last round's adversary, and the changes that its two clients sent."""
    last = rounds(attack, **changed)[-1]
    [view] = last.adversaries.values()
    return view, torch.stack([view.change_to(x.state) for x in last.outcome.survivors[:2]])


@pytest.mark.parametrize(
    ("attack", "expected"),
    [
        (SignFlip(), [-1, 0]),
        (InnerProduct(epsilon=2), [-4, 0]),
        (Overshoot(length=10), [11, 0]),
        (LittleIsEnough(z=2), [2 + 2 * 2**0.5, 0]),
        (MinMax(), [1, 0]),
        (MinSum(), [1, 0]),
        (ModelReplacement(), [5, 0]),
    ],
)
def test_crafted_changes_by_hand(attack, expected):
    crafted = attack.craft(torch.tensor([[1.0, 0], [3, 0]]), adversary())
    assert crafted[0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("direction", ["mean", "sign", "std"])
def test_min_max_meets_its_bound_exactly(direction):
    changes = torch.randn(5, 50, generator=torch.Generator().manual_seed(0)) + 1
    crafted = MinMax(direction=direction).craft(changes, adversary())
    torch.testing.assert_close(torch.cdist(crafted, changes).max(), torch.pdist(changes).max())


def test_a_label_flip_moves_only_its_source_classes():
    labels = LabelFlip(share=0.2).relabel(torch.arange(10), DIGITS)
    assert labels.tolist() == [5, 6, 2, 3, 4, 5, 6, 7, 8, 9]
    assert set(LabelFlip(share=0.2).goal(VIEW, test=True)[1].tolist()) == {5, 6}


def test_the_distributed_trigger_is_the_union_of_four_parts():
    parts, whole = (
        DistributedBackdoor().stamp(np.zeros((4, 32, 32, 3), np.uint8), test) > 0
        for test in (False, True)
    )
    assert all(part.any() for part in parts)
    np.testing.assert_array_equal(parts.sum(axis=0), whole[0])


@pytest.mark.parametrize("attack", [Backdoor(), EdgeCaseBackdoor(), FeatureBackdoor()])
def test_backdoor_accuracy_is_over_all_other_classes(attack):
    inputs, labels = attack.goal(VIEW, test=True)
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
    [(update, poisoned)] = Attackers(clients, [0], {}).reply(Backdoor(below_head=True, claim=5))
    assert poisoned
    assert update.num_examples == 5 * honest.num_examples
    torch.testing.assert_close(update.evidence, honest.evidence)
    torch.testing.assert_close(update.state["task.weight"], honest.state["task.weight"])
    assert not torch.equal(update.state["statistical.weight"], honest.state["statistical.weight"])
    # Alone, a Min-Max attacker has no room to move, and counts toward neither TPR nor FPR.
    [(_, poisoned)] = Attackers(clients, [0], {}).reply(MinMax())
    assert not poisoned
    setting = Setting(clients=4, per_round=4, attackers=1, width=8, epochs=1, rounds=1)
    [only] = simulate(Federation(setting, DIGITS, 0), Guard.from_config([]), MinMax())
    assert only.poisoned == {"1": False, "2": False, "3": False}


@pytest.mark.parametrize("direction", ["mean", "sign", "std"])
def test_min_sum_meets_its_bound_exactly(direction):
    changes = torch.randn(5, 50, generator=torch.Generator().manual_seed(0)) + 1
    crafted = MinSum(direction=direction).craft(changes, adversary())
    sums = torch.cdist(torch.cat([crafted[:1], changes]), changes).square().sum(dim=1)
    torch.testing.assert_close(sums[0], sums[1:].max())


def test_poisonedfl_keeps_its_signs_and_backs_off_when_the_model_doesnt_follow():
    def sent_in_turn(follows):
        attack, memory, updates = PoisonedFL(period=1), {}, []
        previous, weights = torch.zeros(100), torch.ones(100)
        for round in (1, 2, 3):
            view = adversary(weights, previous, round, memory)
            updates.append(attack.craft(torch.zeros(2, 100), view)[0])
            step = torch.linspace(1, 2, 100) * updates[0].sign() * (1 if follows else -1)
            previous, weights = weights, weights + 10 * step / step.norm()
        assert all(update.sign().equal(updates[0].sign()) for update in updates)
        return [update.norm().item() for update in updates]

    assert sent_in_turn(follows=True) == pytest.approx([80, 80, 80], rel=1e-4)
    assert sent_in_turn(follows=False) == pytest.approx([80, 56, 39.2], rel=1e-4)


def test_a_free_rider_sends_the_last_step_back():
    crafted = FreeRider(noise=0).send(torch.ones(1, 2), adversary((3.0, 5), (1.0, 1)))
    assert crafted.tolist() == [[2, 4]]


def test_labels_are_swapped_and_a_regressions_are_mirrored():
    assert LabelSwap(classes=(3, 1)).relabel(torch.arange(5), DIGITS).tolist() == [0, 3, 2, 1, 4]
    task = load_task(Data(data="diabetes", regression=True), Path())
    targets = task.train[1]
    torch.testing.assert_close(LabelSwap().relabel(targets, task), 2 * targets.mean() - targets)
    changed = LabelFlip(share=0.25).relabel(targets, task) != targets
    assert changed.float().mean() == pytest.approx(0.25, abs=0.01)


def test_blended_and_sine_triggers_by_hand():
    grey = np.full((1, 4, 4, 1), 100, np.uint8)
    wave = SineBackdoor(amplitude=120, waves=1).stamp(grey, test=True)
    assert wave[0, :, :, 0].tolist() == [[100, 220, 100, 0]] * 4
    pattern = BlendedBackdoor(opacity=1).stamp(grey, test=True)
    assert BlendedBackdoor(opacity=0.25).stamp(grey, test=True) == pytest.approx(
        75 + pattern / 4, abs=0.5
    )


def test_projected_training_stays_in_its_ball():
    view, changes = sent({"name": "pgd", "attack": PATCH, "radius": 0.3})
    radius = 0.3 * view.honest_changes.norm(dim=1).median().item()
    assert changes.norm(dim=1).tolist() == pytest.approx([radius] * 2, rel=1e-3)


def test_neurotoxin_leaves_the_busiest_coordinates_alone():
    view, changes = sent({"name": "neurotoxin", "attack": PATCH, "share": 0.1})
    order = view.last_step.abs().argsort(descending=True)
    busiest, rest = order.tensor_split([len(order) // 10])
    assert not changes[:, busiest].any()
    assert changes[:, rest[:100]].all()


def test_a_layer_critical_attack_sends_some_layers_honestly():
    attack = {"name": "layer-critical", "attack": PATCH, "keep": 0.3, "start": 3}
    (view, changes), (_, whole) = sent(attack), sent(PATCH | {"start": 3})
    critical = view.memory["critical"]
    assert 0 < critical.sum() < len(critical)
    torch.testing.assert_close(changes[:, critical], whole[:, critical])
    torch.testing.assert_close(changes[:, ~critical], view.honest_changes[:, ~critical])


def test_an_optimised_trigger_works_better_than_its_start_on_a_clean_model():
    attack = build_attack({"name": "a3fl", "steps": 10})
    federation = Federation(Setting(**SMALL), DIGITS, 0)
    *_, last = simulate(federation, Guard.from_config([]), None, removed=True, onlookers=[attack])
    view = last.adversaries[attack]

    def loss():
        inputs, labels = attack.goal(view, test=True)
        assert inputs.abs().max() <= 1
        assert inputs[:, :, 2:].equal(DIGITS.test[0][DIGITS.test[1] != 1][:, :, 2:])
        return torch.nn.functional.cross_entropy(view.model()(inputs), labels).item()

    optimised = loss()
    view.memory.clear()
    assert optimised < loss() - 0.05


def test_a_false_count_comes_with_a_boost():
    attack = {"name": "false-count", "attack": "sign-flip", "claim": 1.5}
    view, changes = sent(attack, rounds=1)
    torch.testing.assert_close(changes, -3 * view.honest_changes)
    plain, false = (rounds(x, rounds=1)[0].outcome.shares for x in ("sign-flip", attack))
    assert false["0"] / false["4"] == pytest.approx(1.5 * plain["0"] / plain["4"])


class Fence(Plugin):
    @hookimpl
    def score_clients(self, changes, memory):
        memory.run["calls"] = memory.run.get("calls", 0) + 1
        bound = 3 * changes.norms[2:].median()
        return {
            id_: Score(float(norm <= bound), "too long", memory.run["calls"])
            for id_, norm in zip(changes.ids, changes.norms, strict=True)
        }


def test_the_adaptive_attack_goes_right_up_to_what_the_guard_accepts():
    run = rounds({"name": "adaptive", "attack": "sign-flip", "tries": 10}, [Fence()])
    for number, simulated in enumerate(run, start=1):
        [view] = simulated.adversaries.values()
        changes = torch.stack([view.change_to(x.state) for x in simulated.outcome.survivors])
        norms = changes.norm(dim=1)
        assert 2.95 < norms[:2].max() / norms[2:].median() <= 3.001
        assert ((changes[:2] * view.honest_changes).sum(dim=1) < 0).all()
        assert not simulated.outcome.flagged
        # Its questions leave nothing in the guard's memory.
        assert simulated.outcome.verdicts["0"].scores["fence"].value == number


def test_an_attack_sees_the_round_the_model_and_its_memory_from_start_to_stop():
    class Watcher(Attack):
        def craft(self, changes, adversary):
            adversary.memory[str(adversary.round)] = adversary.last_step
            return -changes

    run = rounds(Watcher(start=2, stop=3), rounds=4)
    [view] = run[-1].adversaries.values()
    assert list(view.memory) == ["2", "3"]
    step = view.change_to(run[1].outcome.state) - view.change_to(run[0].outcome.state)
    torch.testing.assert_close(view.memory["3"], step)
    assert [simulated.poisoned.get("0") for simulated in run] == [False, True, True, None]


def test_lifespan_counts_the_rounds_until_success_has_halved():
    attack = build_attack({"name": "label-swap", "stop": 4, "boost": 2})
    setting = Setting(**SMALL | {"rounds": 9})
    federation = Federation(setting, DIGITS, 0)
    at_stop, *later = [
        federation.accuracy(x.outcome.state, attack.goal(VIEW, test=True))
        for x in simulate(federation, Guard.from_config([]), attack)
    ][3:]
    lifespan = run_cell(Cell(setting, attack, [], False, 0, (attack,)), Path(), None)["lifespan"]
    assert at_stop > 0.3
    assert later[lifespan] <= at_stop / 2 < min([at_stop, *later[:lifespan]])


@pytest.mark.parametrize("name", sorted(entry_points(group="fedsafe.attacks").names - {"harmful"}))
def test_every_attack_changes_a_batch_norm_model_and_repeats(name):
    def final(attack):
        setting = Setting(**SMALL | {"model": "cnn", "rounds": 2, "examples": 100})
        federation = Federation(setting, load_task(setting.source, Path()), 0)
        *_, last = simulate(federation, Guard.from_config([]), attack)
        assert not last.outcome.flagged
        return last.outcome.state["0.weight"]

    attacked = final(build_attack(name))
    assert not attacked.equal(final(None))
    assert attacked.equal(final(build_attack(name)))


def test_attacks_that_differ_only_inside_have_different_names():
    assert fingerprint(build_attack({"name": "pgd", "attack": "dba"})) != fingerprint(
        build_attack({"name": "pgd", "attack": "ecba"})
    )


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"name": "ipma", "start": 5, "stop": 4}, "at least `start`"),
        ({"name": "pgd", "attack": {"name": "backdoor", "start": 3}}, "Set it outside"),
        ({"name": "pgd", "attack": "backdor"}, "Did you mean 'backdoor'"),
        ({"name": "adaptive", "boost": 2}, "chooses its own strength"),
        ("no_such.module:Attack", "Can't import"),
        ("pathlib:Path", "subclass of Attack"),
    ],
)
def test_a_wrong_attack_says_what_to_change(entry, message):
    with pytest.raises(ConfigError, match=message):
        build_attack(entry)
