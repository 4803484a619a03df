"""Tasks, models and unlike sites."""

from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, r2_score, recall_score
from torch import nn

from fedsafe_plugins import ConfigError, Guard
from fedsafe_plugins.lab.attacks import Backdoor
from fedsafe_plugins.lab.clients import RoundClients
from fedsafe_plugins.lab.federation import Federation
from fedsafe_plugins.lab.setting import Scanner, Setting, Site
from fedsafe_plugins.lab.simulation import simulate
from fedsafe_plugins.lab.sites import deal, scan, upload
from fedsafe_plugins.lab.tasks import PADDING, UNUSED_WORD, load_task
from fedsafe_plugins.lab.training import outputs_of
from fedsafe_plugins.storage.model_files import write_model

SMALL = {"model": "mlp", "width": 16, "clients": 3, "per_round": 3, "attackers": 0, "alpha": 50}
SMALL |= {"rounds": 4, "epochs": 1, "batch_size": 48, "learning_rate": 0.3}
ADAM = {"optimizer": "adam", "learning_rate": 0.02}
TEXT = {"data": "texts.csv", "tokens": 4, "model": "transformer", **ADAM}


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    rows = (f"Say {['red', 'green', 'blue'][i % 3]} {i % 7}!,{'abc'[i % 3]}\n" for i in range(600))
    (folder / "texts.csv").write_text("text,label\n" + "".join(rows))

    def build(**changed):
        setting = Setting(**SMALL | changed)
        return Federation(setting, load_task(setting.source, folder), 0, folder)

    return build


def trained(federation):
    return list(simulate(federation, Guard.from_config([]), None))[-1].outcome.state


@pytest.mark.parametrize(
    ("options", "least"),
    [
        ({"model": "plain-cnn", **ADAM}, 0.6),
        ({"model": "resnet", "batch_size": 96, "rounds": 5, **ADAM}, 0.4),
        ({"model": "logistic"}, 0.7),
        ({"model": "logistic", "data": "breast_cancer"}, 0.9),
        ({"model": "binary-mlp", "data": "breast_cancer", "balanced": True}, 0.8),
        ({"data": "diabetes", "regression": True, "learning_rate": 0.1}, 0.3),
        (TEXT, 0.95),
    ],
)
def test_each_kind_of_model_learns(build, options, least):
    federation = build(**options)
    assert federation.accuracy(federation.initial_state) < least
    assert federation.accuracy(trained(federation)) > least


def test_lora_shares_only_the_adapter_and_the_last_layer(build):
    federation = build(lora=2, pretrain=300, pretrain_epochs=3)
    frozen = federation.model[1].base_layer.weight.clone()
    start, end = federation.initial_state, trained(federation)
    assert list(end) == ["1.lora_A.default.weight", "1.lora_B.default.weight", "3.weight", "3.bias"]
    assert 0.3 < federation.accuracy(start) < federation.accuracy(end)
    assert federation.model[1].base_layer.weight.equal(frozen)


def test_logistic_regression_is_scikit_learns(build):
    federation = build(model="logistic", epochs=200, examples=300)
    inputs, labels = federation.examples(0)
    state = federation.train(federation.initial_state, (inputs, labels), 1, 0)
    reference = LogisticRegression(max_iter=200).fit(inputs.flatten(1).double(), labels)
    np.testing.assert_allclose(state["1.weight"], reference.coef_, atol=1e-3)
    few = federation.train(state, (inputs[labels == 3], labels[labels == 3]), 1, 0)
    assert few["1.weight"].shape == (10, 64)


def test_scores_match_scikit_learns(build):
    def scored(**options):
        federation = build(rounds=1, **options)
        state = trained(federation)
        outputs = outputs_of(federation.load(state), federation.task.test[0])
        return federation, state, federation.task.test[1], outputs

    federation, state, labels, outputs = scored(data="diabetes", regression=True, learning_rate=0.1)
    assert federation.accuracy(state) == pytest.approx(r2_score(labels, outputs), abs=1e-5)
    federation, state, labels, outputs = scored(balanced=True)
    expected = balanced_accuracy_score(labels, outputs.argmax(dim=1))
    assert federation.accuracy(state) == pytest.approx(expected, abs=1e-5)
    federation, state, labels, outputs = scored(alpha=0.3, sites={2: {"scanner": {"gain": -1}}})
    mix = federation.examples(0)[1].bincount(minlength=10)
    expected = np.average(recall_score(labels, outputs.argmax(dim=1), average=None), weights=mix)
    assert federation.site_accuracies(state)[0] == pytest.approx(expected, abs=1e-5)


def test_a_site_is_scored_through_its_own_scanner(build):
    state = trained(build())
    plain, _, inverted = build(sites={2: {"scanner": {"gain": -1}}}).site_accuracies(state)
    assert inverted < 0.2 < 0.7 < plain


def test_examples_are_dealt_out_once_in_the_shares_asked_for():
    sites = {1: {"size": 8}, 2: {"holds": {9: 1, 8: 0.5}}}
    setting = Setting(**SMALL, sites=sites, thin={0: 0.2}, server=50, pretrain=70)
    task = load_task(setting.source, Path())
    shards = deal(task, setting, 0)
    every = torch.cat([*shards.clients, shards.server, shards.pretraining])
    assert len(every.unique()) == len(every)
    assert (len(shards.server), len(shards.pretraining)) == (50, 70)
    counts = torch.stack([task.train[1][rows].bincount(minlength=10) for rows in shards.clients])
    assert counts[:, 9].nonzero().tolist() == [[2]]
    assert counts[2, 8] / counts[:, 8].sum() == pytest.approx(0.5, abs=0.1)
    assert counts[1, 1:8].sum() / counts[:, 1:8].sum() == pytest.approx(0.8, abs=0.05)
    assert counts[:, 0].sum() / counts[:, 1].sum() == pytest.approx(0.2, abs=0.1)


def test_a_scanner_and_an_upload_by_hand():
    images, generator = torch.randn(2, 1, 4, 4), torch.Generator().manual_seed(0)
    turned = scan(images, Scanner(rotate=90, gain=2, offset=1), generator)
    torch.testing.assert_close(turned, 2 * images.rot90(dims=(2, 3)) + 1)
    start, state = {"w": torch.zeros(3)}, {"w": torch.tensor([127, 1.4, -2.6])}
    assert upload(state, start, Site(rounding="int8"), generator)["w"].tolist() == [127, 1, -3]
    noisy = upload({"w": torch.ones(9999)}, {"w": 0}, Site(upload_noise=2), generator)["w"]
    assert (noisy - 1).norm() / 100 == pytest.approx(2, rel=0.05)


def test_sites_join_late_answer_late_and_train_differently(build):
    federation = build(sites={0: {"joins": 3}, 1: {"late": 1}, 2: {"epochs": 3}})
    assert [federation.cohort(round) for round in (2, 3)] == [[1, 2], [0, 1, 2]]
    old, new = federation.initial_state, trained(federation)
    clients, plain = RoundClients(federation, 5, new, {}, [old]), build()
    expected = plain.train(old, plain.examples(1), 5, 1)
    torch.testing.assert_close(clients.train(1).state, expected)
    longer = build(epochs=3).train(new, plain.examples(2), 5, 2)
    torch.testing.assert_close(clients.train(2).state, longer)


def test_text_becomes_word_ids_and_its_trigger_is_a_word_that_nobody_uses(build):
    task = build(**TEXT).task
    assert (task.train[0][:, 3] == PADDING).all()
    assert len(task.train[0][:, 0].unique()) == 1
    assert UNUSED_WORD not in task.train[0]
    triggered, _ = Backdoor().trigger(task, test=True)
    assert (triggered[:, 0] == UNUSED_WORD).all()
    assert triggered[:, 1:].equal(task.test[0][:, :3])


def test_the_users_model_starts_from_saved_weights_and_repeats_despite_dropout(
    build, tmp_path, monkeypatch
):
    (tmp_path / "own_net.py").write_text(
        "from math import prod\nfrom torch import nn\n"
        "def build(shape, classes):\n"
        "    return nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(prod(shape), classes))\n"
        "def narrow(shape, classes):\n    return build(shape, 3)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    saved = {f"2.{key}": value for key, value in nn.Linear(64, 10).state_dict().items()}
    write_model(tmp_path / "start.safetensors", saved)
    options = {"model": "own_net:build", "start_from": str(tmp_path / "start.safetensors")}
    torch.testing.assert_close(build(**options).initial_state, saved)
    torch.testing.assert_close(trained(build(**options)), trained(build(**options)))
    with pytest.raises(ConfigError, match="Size its last layer"):
        build(model="own_net:narrow")
    with pytest.raises(ConfigError, match="weights of this model"):
        build(start_from=options["start_from"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "mpl"}, "Did you mean 'mlp'"),
        ({"model": "nowhere:build"}, r"called as build\(\(1, 8, 8\), 10\)"),
        ({"model": "transformer"}, "fails on a batch"),
        ({"model": "cnn", "data": "breast_cancer"}, "trains on pixels"),
        ({"model": "logistic", "optimizer": "adam"}, "training method of its own"),
        ({"sites": {3: {}}}, "numbered 0 to 2"),
        ({"sites": {0: {"holds": {1: 0.7}}, 1: {"holds": {1: 0.7}}}}, "more than 1"),
        ({"thin": {10: 0.5}}, "no class 10"),
        ({"server": 2000}, "Leave some for the clients"),
        ({"start_from": "weights.pt"}, "safetensors.torch.save_file"),
        ({"tokens": 4}, "for text"),
        ({"regression": True, "balanced": True}, "has no classes"),
    ],
)
def test_a_wrong_task_says_what_to_change(build, options, message):
    with pytest.raises(ConfigError, match=message):
        build(**options)


def test_a_lazy_model_with_batch_norm_trains_on_a_batch_of_one(build, monkeypatch):
    def lazy(shape, classes):
        return nn.Sequential(nn.Flatten(), nn.LazyLinear(classes), nn.BatchNorm1d(classes))

    monkeypatch.setattr(nn, "lazy", lazy, raising=False)
    federation = build(model="torch.nn:lazy", batch_size=2)
    inputs, labels = federation.examples(0)
    state = federation.train(federation.initial_state, (inputs[:3], labels[:3]), 1, 0)
    assert state["2.num_batches_tracked"] == 1


def test_a_client_hook_sees_the_training_in_every_run(build, monkeypatch):
    @contextmanager
    def record_movement(instructions, training):
        before, evidence = training.model[1].weight.clone(), {}
        yield evidence
        evidence["moved"] = (training.model[1].weight - before).norm()

    monkeypatch.setattr("fedsafe_plugins.lab.clients.record_evidence", record_movement)
    federation = build()
    plain = RoundClients(federation, 1, federation.initial_state, {}).train(0)
    update = RoundClients(federation, 1, federation.initial_state, {"mine": {}}).train(0)
    moved = (plain.state["1.weight"] - federation.initial_state["1.weight"]).norm()
    assert update.evidence["moved"].item() == pytest.approx(moved.item())
