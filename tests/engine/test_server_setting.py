import copy
import itertools

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fedsafe_plugins import ClientUpdate, ConfigError, Guard, Host
from fedsafe_plugins.models.losses import mean_loss
from server_task import INPUTS, LABELS, Net, clean_batches, trained

BY_PATH = {"model": "server_task:Net", "data": "server_task:clean_batches"}
FORMS = {
    "paths": BY_PATH,
    "factories": {"model": Net, "data": clean_batches},
    "objects": {"model": Net(), "data": DataLoader(TensorDataset(INPUTS, LABELS), 16, True)},
    "one pair": {"model": Net, "data": (INPUTS, LABELS)},
    "dicts": {"model": Net, "data": [{"x": INPUTS, "label": LABELS}]},
}


def play(guard, rename=dict):
    start = Net().state_dict()
    good = trained(start, LABELS)
    reversed_ = {key: start[key] - 5 * (good[key] - x) for key, x in Net().named_parameters()}
    states = [good, start | {key: x.detach() for key, x in reversed_.items()}]
    replies = [ClientUpdate(id_, rename(x), 10) for id_, x in zip("ab", states, strict=True)]
    return guard.run_round(rename(start), replies)


@pytest.mark.parametrize("defense", ["validation-gate", "fltrust"])
@pytest.mark.parametrize("form", FORMS)
def test_a_lent_model_and_examples_find_the_bad_one_of_two(defense, form):
    assert play(Guard.from_config({"defenses": defense, "server": FORMS[form]})).flagged == ["b"]


@pytest.mark.parametrize(
    "rename",
    [
        lambda state: {str(i): x for i, x in enumerate(state.values())},
        lambda state: {key.removeprefix("layers."): x for key, x in state.items()},
    ],
    ids=["by position", "a submodule's"],
)
def test_the_state_may_have_other_names(rename):
    guard = Guard.from_config({"defenses": "validation-gate", "server": BY_PATH})
    assert play(guard, rename).flagged == ["b"]


def test_fltrust_trains_as_a_given_function_would():
    own = {"name": "fltrust", "train": lambda state: trained(state, LABELS, steps=3)}
    lent = {"name": "fltrust", "learning_rate": 0.2, "epochs": 3}
    torch.testing.assert_close(
        play(Guard.from_config({"defenses": [lent], "server": FORMS["one pair"]})).state,
        play(Guard.from_config([own])).state,
    )


def test_the_toolkits_model_is_borrowed_and_comes_back_as_it_was():
    model = Net().train()
    nn.init.ones_(model.layers[0].weight)
    before = copy.deepcopy(model.state_dict())
    guard = Guard.from_config(
        {"defenses": "validation-gate,fltrust", "server": {"data": clean_batches}}
    )
    guard.attach(Host(model=model))
    random_state = torch.get_rng_state()
    assert play(guard).flagged == ["b"]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.training
    assert all(parameter.grad is None for parameter in model.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    ("server", "message"),
    [
        (BY_PATH | {"model": "server_task:Nett"}, r"server: model = .*Nett"),
        (BY_PATH | {"data": "no_such_module:batches"}, r"server: data = .*no_such_module"),
        (BY_PATH | {"modle": "server_task:Net"}, "Did you mean 'model'"),
        (BY_PATH | {"model": nn.Linear(4, 3)}, r"can't be matched.*'layers\.0\.weight'"),
        (BY_PATH | {"model": "torch.nn:Linear"}, r"Linear\(\) raised TypeError"),
        (BY_PATH | {"model": "server_task:INPUTS"}, "model gives a Tensor"),
        (BY_PATH | {"data": []}, "between 1 and"),
        (BY_PATH | {"data": itertools.repeat((INPUTS, LABELS))}, "between 1 and"),
        (BY_PATH | {"data": [(INPUTS[:, :2], LABELS)]}, "fails on the first batch"),
        ({"model": Net}, "needs clean examples"),
        ({"data": clean_batches}, "needs a model on the server"),
        ("server_task:Net", "server = "),
    ],
)
def test_a_wrong_setting_is_refused_before_round_1(server, message):
    with pytest.raises(ConfigError, match=message):
        Guard.from_config({"defenses": "fltrust", "server": server}).instructions(
            Net().state_dict()
        )


def test_a_setting_that_nothing_uses_is_pointed_out(caplog):
    Guard.from_config({"defenses": "median", "server": BY_PATH}).instructions(Net().state_dict())
    assert "none of the listed defenses needs it" in caplog.text


@pytest.mark.parametrize(
    ("labels", "outputs", "reference"),
    [
        (LABELS, 3, nn.functional.cross_entropy),
        (LABELS % 2, 1, lambda z, y: nn.BCEWithLogitsLoss()(z[:, 0], y.float())),
        (LABELS * 0.7, 1, lambda z, y: nn.MSELoss()(z[:, 0], y)),
        (INPUTS, 4, nn.MSELoss()),
    ],
    ids=["classes", "one logit", "regression", "vectors"],
)
def test_the_loss_follows_the_labels(labels, outputs, reference):
    model = nn.Linear(4, outputs)
    batches = zip(INPUTS.split(25), labels.split(25), strict=True)
    assert mean_loss(model, batches) == pytest.approx(reference(model(INPUTS), labels).item())
