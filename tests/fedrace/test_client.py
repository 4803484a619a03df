import copy
import sys
from types import ModuleType

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fedsafe_plugins import FedSafeError, Guard, Training, record_evidence
from fedsafe_plugins.defenses.fedrace import (
    HStatNet,
    class_representations,
    fit_task_net,
    train_two_step,
)
from fedsafe_plugins.defenses.fedrace.training import triplet_loss


@pytest.fixture
def data():
    torch.manual_seed(0)
    labels = torch.arange(60) % 3
    return torch.randn(60, 6) + 3 * torch.eye(6)[labels], labels


def test_representations_are_class_means_at_the_last_layers_input(data):
    x, y = data
    body = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Dropout())
    model = nn.Sequential(body, nn.Linear(5, 4), nn.LogSoftmax(dim=1))
    body[0].eval()
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    evidence = class_representations(model, DataLoader(TensorDataset(x, y), 7, shuffle=True))
    torch.testing.assert_close(model.state_dict(), state)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert [layer.training for layer in body] == [False, True, True]
    means = [body.eval()(x[y == c]).mean(dim=0) for c in range(3)]
    torch.testing.assert_close(
        evidence["fedrace.representations"], torch.stack([*means, torch.zeros(5)])
    )
    assert evidence["fedrace.counts"].tolist() == [20, 20, 20, 0]


def test_dict_batches_and_the_client_hook_give_the_same_evidence(data):
    model = nn.Linear(6, 3)
    instructions = Guard.from_config("fedrace").instructions(model.state_dict())
    with record_evidence(
        instructions, Training(model, [{"img": data[0], "label": data[1]}])
    ) as got:
        pass
    torch.testing.assert_close(got, class_representations(model, [data]))


@pytest.mark.parametrize(
    ("model", "batches", "message"),
    [
        (nn.Linear(2, 2), [], "no batches"),
        (nn.Linear(2, 2), [torch.ones(1, 2)], "must be"),
        (nn.Linear(2, 2), [(torch.ones(1, 2), [2])], "0 to 1"),
        (nn.Linear(2, 2), [(torch.ones(1, 2), [0.5])], "class indices"),
        (nn.Linear(2, 2), [(torch.ones(1, 3, 2), [0])], "one feature vector"),
        (nn.LayerNorm(2), [(torch.ones(1, 2), [0])], "ends in an nn.Linear"),
    ],
)
def test_what_is_no_classifier_or_no_batch_is_refused(model, batches, message):
    with pytest.raises(FedSafeError, match=message):
        class_representations(model, batches)


def test_triplet_loss_by_hand():
    # Anchor 0: 4 - 1 + 0.1. Anchor 2: 4 - 9 + 0.1 < 0. Anchor -1 has no positive.
    loss = triplet_loss(torch.tensor([[0.0], [2.0], [-1.0]]), torch.tensor([0, 0, 1]))
    assert loss.item() == pytest.approx(3.1)


def test_two_step_training_moves_both_nets_and_reports_the_received_one(data):
    extractor = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8))
    frozen = copy.deepcopy(extractor.state_dict())
    model = HStatNet(extractor, classes=3, features=8, dim=4).train()
    received, before = class_representations(model, [data]), copy.deepcopy(model.state_dict())
    evidence = train_two_step(model, [data], epochs=2, batch_size=16, learning_rate=0.01)
    torch.testing.assert_close(evidence, received)
    assert {key.split(".")[0] for key in before} == {"statistical", "task"}
    assert not torch.equal(model.statistical.weight, before["statistical.weight"])
    assert not torch.equal(model.task.weight, before["task.weight"])
    torch.testing.assert_close(extractor.state_dict(), frozen)
    assert model.double()(data[0].double()).dtype == torch.float64


def test_a_new_client_fits_only_the_task_net(data):
    model = HStatNet(None, classes=3, features=6, dim=6)
    statistical = copy.deepcopy(model.statistical.state_dict())
    fit_task_net(model, [data], epochs=30, learning_rate=0.1)
    torch.testing.assert_close(model.statistical.state_dict(), statistical, rtol=0, atol=0)
    assert (model(data[0]).argmax(dim=1) == data[1]).float().mean() > 0.9


TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
IMAGE = {**TINY, "image_size": 8, "patch_size": 4}


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("bert", {**TINY, "vocab_size": 9}),
        ("vit", IMAGE),
        ("clip", {"vision_config": IMAGE, "text_config": TINY}),
        ("resnet", {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}),
    ],
)
def test_a_hugging_face_model_by_name_is_an_extractor(tmp_path, kind, config):
    pytest.importorskip("transformers")
    from transformers import AutoConfig, AutoModel

    AutoModel.from_config(AutoConfig.for_model(kind, **config)).save_pretrained(tmp_path)
    tokens = {"input_ids": torch.randint(9, (4, 3)), "attention_mask": torch.ones(4, 3).long()}
    inputs = tokens if kind == "bert" else {"pixel_values": torch.randn(4, 3, 8, 8)}
    model = HStatNet(str(tmp_path), classes=2, dim=5)
    evidence = train_two_step(model, [{**inputs, "labels": torch.tensor([0, 1, 0, 1])}])
    assert evidence["fedrace.representations"].shape == (2, 5)
    assert model(**inputs).shape == (4, 2)


def test_under_opacus_evidence_leaves_only_when_asked_for(monkeypatch):
    monkeypatch.setitem(sys.modules, "opacus", ModuleType("opacus"))
    training = Training(torch.nn.Linear(2, 2), [(torch.eye(2), torch.arange(2))])
    for asked in (False, True):
        with record_evidence({"fedrace": {}}, training, despite_local_dp=asked) as evidence:
            pass
        assert bool(evidence) == asked
