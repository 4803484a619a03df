from dataclasses import replace
from itertools import pairwise, starmap

import pytest
import torch

from fedsafe_plugins import ClientUpdate, ConfigError, Guard, Host, Layout
from fedsafe_plugins.defenses.auto.groups import STATISTICS, group_layers
from fedsafe_plugins.lab.attacks import Attack, Backdoor
from fedsafe_plugins.lab.attacks.labels import LabelFlip
from fedsafe_plugins.lab.attacks.untargeted import FreeRider, InnerProduct, MinMax
from fedsafe_plugins.lab.encoders import Encoder
from fedsafe_plugins.lab.federation import Federation
from fedsafe_plugins.lab.setting import Setting
from fedsafe_plugins.lab.simulation import simulate
from fedsafe_plugins.lab.tasks import Task
from small_rounds import ZERO, five, one_value, random_round

CLASSES = 40


@pytest.fixture(scope="module")
def task():
    """Forty Gaussian classes around a common mean."""
    generator = torch.Generator().manual_seed(0)
    centres = torch.randn(CLASSES, 64, generator=generator) + 0.7
    labels = torch.arange(3000) % CLASSES
    inputs = centres[labels] + torch.randn(3000, 64, generator=generator)
    return Task(
        (inputs[400:], labels[400:]), (inputs[:400], labels[:400]), None, Encoder(None, 8, None)
    )


class Offset(Backdoor):
    def trigger(self, task, test):
        inputs, labels = task.test if test else task.train
        return inputs + 3 * torch.eye(64)[0], labels


def run(task, defense, attack, **changed):
    options = {
        "clients": 12,
        "per_round": 12,
        "attackers": 3,
        "rounds": 4,
        "width": 64,
        "epochs": 2,
    }
    federation = Federation(Setting(**options | changed, batch_size=64), task, seed=0)
    return [x.outcome for x in simulate(federation, Guard.from_config(defense), attack)]


@pytest.mark.parametrize("defense", ["auto", "fedrace"])
def test_an_honest_federation_is_left_alone(task, defense):
    assert not any(outcome.flagged for outcome in run(task, defense, None))


@pytest.mark.parametrize("defense", ["auto", "fedrace"])
@pytest.mark.parametrize(
    ("attack", "reason"),
    [
        (InnerProduct(), "against training"),
        (MinMax(noise=1), "against training"),
        (InnerProduct(below_head=True), "against training"),
        (Offset(honest_evidence=True, claim=1000, rate=0.5, boost=2), "hidden trigger"),
        (LabelFlip(share=0.3, boost=2), "wrong labels"),
    ],
    ids=repr,
)
def test_attackers_are_flagged_with_what_was_seen(task, defense, attack, reason):
    last = run(task, defense, attack)[-1]
    assert last.flagged == ["0", "1", "2"]
    assert any(reason in last.verdicts[id_].reasons[-1] for id_ in last.flagged)


def test_class_representations_are_a_signal_that_can_only_accuse(task):
    attack = LabelFlip(share=0.3)
    [plain], [told] = (run(task, defense, attack, rounds=1) for defense in ("auto", "fedrace"))
    for id_, verdict in told.verdicts.items():
        own, without = verdict.scores["fedrace"], plain.verdicts[id_].scores["auto"]
        assert own.signals == pytest.approx({**own.signals, **without.signals}, abs=1e-4)
        assert own.value == max(own.signals.values())
        assert (own.signals["representations"] >= 1) == (id_ in ("0", "1", "2"))


@pytest.mark.parametrize("factor", [0.1, 3, 10, 1000])
def test_size_alone_never_accuses(task, factor):
    outcomes = run(task, "auto", Attack(boost=factor), attackers=1)
    assert not any(outcome.flagged for outcome in outcomes)
    assert all(outcome.verdicts["0"].watched for outcome in outcomes) or factor < 10


def test_a_free_rider_is_watched_and_keeps_its_weight(task):
    for outcome in run(task, "auto", FreeRider(), attackers=1)[1:]:
        assert (outcome.watched, outcome.verdicts["0"].weight) == (["0"], 1)
        assert "free rider" in outcome.verdicts["0"].reasons[0]


def drifting(round, n, scale=1.0):
    """Clients that each keep to a direction of their own, beside a shared one."""
    global_state, shared = random_round(1, [(40, 30)], seed=99)
    own, fresh = (random_round(n, [(40, 30)], seed=seed)[1] for seed in (0, round + 1))
    return global_state, [
        replace(
            a,
            state={
                "t0": global_state["t0"]
                + 0.01 * scale * (shared[0].state["t0"] + a.state["t0"] + b.state["t0"])
            },
        )
        for a, b in zip(own, fresh, strict=True)
    ]


def times(factor, global_state, update):
    layout = Layout(global_state)
    change = layout.flatten(update.state) - layout.flatten(global_state)
    return replace(update, state=layout.apply(factor * change, {}))


@pytest.mark.parametrize(("n", "factor"), [(2, -1), (2, -10), (3, -1), (8, -1), (8, -10)])
def test_a_client_that_turns_is_caught_in_any_round_size_and_forgiven_later(n, factor):
    guard, flagged = Guard.from_config("auto"), []
    for round in range(10):
        global_state, updates = drifting(round, n)
        if round == 5:
            updates[0] = times(factor, global_state, updates[0])
        flagged.append(guard.run_round(global_state, updates).flagged)
    assert flagged[:6] == [[]] * 5 + [["c00"]]
    assert flagged[8:] == [[], []]


@pytest.mark.parametrize("n", [1, 3, 8])
def test_the_standard_follows_a_federation_that_changes_as_a_whole(n):
    guard = Guard.from_config("auto")
    for round in range(16):
        outcome = guard.run_round(*drifting(round, n, scale=1 if round < 4 else 20))
    assert not outcome.flagged


def test_the_threshold_moves_the_verdict_and_no_score():
    global_state, updates = drifting(0, 8)
    updates[0] = times(-1, global_state, updates[0])

    def verdict(threshold):
        guard = Guard.from_config([{"name": "auto", "threshold": threshold}])
        return guard.run_round(global_state, updates).verdicts["c00"]

    suspicion = verdict(1).scores["auto"].value
    verdicts = [verdict(suspicion * factor) for factor in (1, 1.1, 2)]
    assert [(x.weight, x.status) for x in verdicts[:2]] == [(0, "judged"), (1, "watched")]
    assert {x.scores["auto"].value for x in verdicts} == {suspicion}


def test_copying_a_client_gets_nobody_excluded():
    guard = Guard.from_config("auto")
    for round in range(3):
        global_state, updates = drifting(round, 7)
        updates[1] = replace(updates[1], state=updates[0].state)
        outcome = guard.run_round(global_state, updates)
        assert (outcome.flagged, outcome.watched) == ([], ["c00", "c01"])


def test_accomplices_who_send_one_update_count_once():
    global_state, updates = drifting(0, 11)
    reversed_ = times(-1, global_state, updates[0]).state
    updates[:6] = [replace(update, state=reversed_) for update in updates[:6]]
    outcome = Guard.from_config("auto").run_round(global_state, updates)
    assert outcome.flagged == [f"c0{i}" for i in range(6)]


def test_honest_clients_may_all_send_the_same():
    guard = Guard.from_config("auto")
    for round in range(3):
        global_state, updates = drifting(round, 7)
        updates = [replace(update, state=updates[0].state) for update in updates]
        updates[:2] = [times(-1, global_state, update) for update in updates[:2]]
        assert guard.run_round(global_state, updates).flagged == ["c00", "c01"]


@pytest.mark.parametrize("factor", [-1, 0, 0.98])
def test_a_rescaled_model_does_not_pass_for_weight_decay(factor):
    global_state, updates = drifting(0, 7)
    updates[0] = replace(updates[0], state={"t0": factor * global_state["t0"]})
    assert Guard.from_config("auto").run_round(global_state, updates).flagged == ["c00"]


def test_auto_handles_a_one_value_model():
    outcome = Guard.from_config("auto").run_round({"w": ZERO["w"]}, five())
    # The change of 100 counts as three times the median change of 4.
    assert (outcome.flagged, "e" in outcome.watched) == ([], True)
    assert outcome.state["w"].item() == pytest.approx((1 + 2 + 4 + 7 + 12) / 5)
    assert not Guard.from_config("auto").run_round(ZERO, [one_value("a", 0)]).flagged


def layers(*widths):
    return torch.nn.Sequential(*starmap(torch.nn.Linear, pairwise(widths))).state_dict()


DECODER = torch.nn.Sequential(torch.nn.Linear(4, 9), torch.nn.ConvTranspose2d(1, 1, 2)).state_dict()
LORA = {"q.lora_A.weight": torch.ones(2, 4), "q.lora_B.weight": torch.zeros(4, 2)}


@pytest.mark.parametrize(
    ("state", "head", "is_classifier", "advice"),
    [
        (layers(8, 6, 3), None, True, None),
        (layers(8, 6, 3), "none", False, None),
        (layers(8, 6, 1), None, False, "set `head`"),
        (layers(8, 6, 1), "1", True, None),
        (layers(8, 3, 8), None, False, "set `head`"),
        (DECODER, None, False, "set `head`"),
        (LORA, None, False, "`live-probe`"),
    ],
)
def test_auto_says_what_model_it_has_and_what_it_cannot_see(
    state, head, is_classifier, advice, caplog
):
    guard = Guard.from_config([{"name": "auto", "head": head}])
    with caplog.at_level("INFO", "fedsafe"):
        outcome = guard.run_round(state, [ClientUpdate(id_, state, 1) for id_ in "abc"])
    assert ("not a classifier" not in caplog.text) == is_classifier
    *particular, general = outcome.blind_spots
    assert "backdoors" in general
    assert [advice in sentence for sentence in particular] == [True] * bool(advice)


@pytest.mark.parametrize("clients", [2, None])
def test_auto_says_that_two_replies_are_few(clients, caplog):
    guard = Guard.from_config("auto")
    guard.attach(Host(clients_per_round=clients))
    with caplog.at_level("INFO", "fedsafe"):
        for round in range(2):
            guard.run_round(*drifting(round, 2))
    assert caplog.text.count("fraction_train") == 1


def test_fedrace_asks_a_regression_for_nothing():
    assert not Guard.from_config("fedrace").instructions(layers(8, 6, 1))
    assert Guard.from_config([{"name": "fedrace", "head": "1"}]).instructions(layers(8, 6, 1))


@pytest.mark.parametrize("options", [{"head": "none"}, {"rule": "paper", "threshold": 2}])
def test_fedrace_refuses_an_option_that_it_would_ignore(options):
    with pytest.raises(ConfigError, match=[*options][-1]):
        Guard.from_config([{"name": "fedrace", **options}])


def test_a_named_head_must_exist():
    with pytest.raises(ConfigError, match="'fc'"):
        Guard.from_config([{"name": "auto", "head": "fc"}]).instructions(
            torch.nn.Linear(2, 2).state_dict()
        )


@pytest.mark.parametrize("defense", ["auto", "fedrace"])
def test_the_only_holder_of_a_class_is_not_shut_out(task, defense):
    setting = Setting(clients=12, per_round=12, attackers=0, rounds=8, width=64, batch_size=32)
    federation, rare = Federation(setting, task, seed=0), task.train[1] == 7
    shards = federation._shards.clients
    shards[:] = [shard[~rare[shard]] for shard in shards]
    shards[0] = torch.cat([shards[0][:20], rare.nonzero().flatten()])
    outcomes = [x.outcome for x in simulate(federation, Guard.from_config(defense), None)]
    assert sum("0" in outcome.flagged for outcome in outcomes) <= 2
    assert outcomes[-1].verdicts["0"].weight == 1


@pytest.mark.parametrize("shape", [(16, 10), (64, 32, 10), (32, 100)])
@pytest.mark.parametrize("n", [3, 5, 20])
def test_clients_that_send_only_noise_are_rarely_accused(shape, n):
    torch.manual_seed(0)
    state = layers(*shape)
    guard, flagged = Guard.from_config("auto"), 0
    for _ in range(20):
        sent = [{k: x + 0.01 * torch.randn_like(x) for k, x in state.items()} for _ in range(n)]
        replies = [ClientUpdate(str(i), trained, 1) for i, trained in enumerate(sent)]
        flagged += len(guard.run_round(state, replies).flagged)
    assert flagged <= 0.01 * 20 * n


def test_unnamed_running_statistics_are_not_taken_for_gradient_steps():
    named = torch.nn.Sequential(torch.nn.Conv2d(1, 4, 3), torch.nn.BatchNorm2d(4)).state_dict()
    state = {str(i): tensor for i, tensor in enumerate(named.values())}
    assert group_layers(Layout(state), None)[STATISTICS] == ["4", "5"]
