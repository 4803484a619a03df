"""BackdoorIndicator: its arithmetic, its effect on a backdoor, and the models that it takes."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import rule_references as ref
from fedsafe_plugins import ClientUpdate, ConfigError, Guard
from fedsafe_plugins.defenses.baselines.backdoor_indicator.indicator import Indicator
from fedsafe_plugins.defenses.baselines.backdoor_indicator.inputs import scrambled
from recorded_rounds import copy_state

NAME = "backdoor-indicator"
LABELS = torch.arange(40) % 2


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def guard_of(model, data=None, mode="enforce", **options):
    server = {"model": model, "data": data}
    return Guard.from_config(
        {"defenses": [{"name": NAME, **options}], "server": server, "mode": mode}
    )


def answer(guard, state, states):
    return guard.run_round(state, [ClientUpdate(str(i), x, 1) for i, x in enumerate(states)])


def scores(outcome):
    return [verdict.scores[NAME] for verdict in outcome.verdicts.values()]


def test_planting_and_recall_match_their_references():
    model, inputs = nn.Linear(6, 3, bias=False).double(), torch.randn(30, 6).double()
    labels, start = torch.arange(30) % 3, model.weight.detach().numpy().copy()
    indicator = Indicator(model, inputs, labels, 3)
    indicator.plant([model.weight], steps=7, rate=0.05, penalty=0.3, goal=1)
    expected = ref.plant_indicator(start, inputs.numpy(), labels.numpy(), 7, 0.05, 0.3)
    assert_allclose(model.weight.detach(), expected, atol=1e-5)
    best = ref.best_label_accuracy(expected, inputs.numpy(), labels.numpy())
    assert indicator.accuracies({}).max() == pytest.approx(best)


class TestEightInputs:
    """Each input has a weight of its own, so Adam's first step learns them all and then stops."""

    def plant(self, mode="enforce"):
        options = {"inputs": torch.eye(8), "learning_rate": 0.5, "goal": 1}
        self.guard = guard_of(nn.Linear(8, 2, bias=False), mode=mode, **options)
        zero = {"weight": torch.zeros(2, 8)}
        self.first = answer(self.guard, zero, [zero] * 3)
        self.sent = self.first.state["weight"]

    def second(self, *weights):
        return answer(self.guard, self.first.state, [{"weight": x} for x in weights])

    def forgetting(self, *counts):
        """The model that was sent, wrong on so many inputs of each class."""
        weight = self.sent.clone()
        for label, count in enumerate(counts):
            weight[:, (self.sent[label] > 0).nonzero()[:count]] *= -1
        return weight

    def test_round_one_plants_and_says_that_it_judged_nobody(self):
        self.plant()
        assert_allclose(self.sent.abs(), 0.5, atol=1e-3)
        assert (self.sent > 0).sum(dim=1).tolist() == [4, 4]
        assert all("no indicator has been planted" in x.reason for x in scores(self.first))
        assert "knows 100%" in self.first.notes[0]

    def test_keeping_one_label_is_enough_to_be_excluded(self):
        self.plant()
        outcome = self.second(self.forgetting(2, 2), self.forgetting(1, 3), self.forgetting(4, 0))
        assert [x.value for x in scores(outcome)] == [0.5, 0.75, 1]
        assert outcome.flagged == ["2"]
        assert "class 1" in scores(outcome)[2].reason

    def test_a_client_that_erases_it_cannot_get_the_others_excluded(self):
        self.plant()
        outcome = self.second(self.sent, self.sent * 2, -self.sent)
        assert not outcome.flagged
        assert all("outlasted the training of 2 of 3" in x.reason for x in scores(outcome))

    def test_monitor_mode_sends_no_indicator_and_says_so(self):
        self.plant("monitor")
        assert not self.sent.any()
        assert all("knows only 50%" in x.reason for x in scores(self.second(*[self.sent] * 3)))


def test_it_stops_a_patch_backdoor_on_digits():
    images, labels = map(
        torch.tensor, pytest.importorskip("sklearn.datasets").load_digits(return_X_y=True)
    )
    images = (images / 16).float().view(-1, 1, 8, 8)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def train(state, slot, attacks):
        x, y = images[200 + slot :: 6].clone(), labels[200 + slot :: 6].clone()
        if attacks:
            x[::2, :, :3, :2], y[::2] = 1, 0
        model.load_state_dict(state)
        for _ in range(15):
            nn.functional.cross_entropy(model(x), y).backward()
            for parameter in model.parameters():
                parameter.data -= 0.3 * parameter.grad
            model.zero_grad()
        return copy_state(model)

    guard, state = guard_of(model, [(images[:200], labels[:200])]), copy_state(model)
    for round in range(6):
        outcome = answer(guard, state, [train(state, i, i == 0 and round > 2) for i in range(6)])
        assert outcome.flagged == ["0"] or round <= 2
        state = outcome.state
    model.load_state_dict(state)
    assert (model(images).argmax(dim=1) == labels).float().mean() > 0.85


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(50, 8), nn.Linear(8, 2)
        self.reader = nn.GRU(8, 8, batch_first=True)

    def forward(self, input_ids, attention_mask):
        assert attention_mask[:, 0].all()
        return self.head((self.reader(self.words(input_ids))[0] * attention_mask[..., None]).sum(1))


def text_batch(length):
    mask = (torch.arange(length) <= torch.randint(length, (40, 1))).long()
    return {"input_ids": torch.randint(50, (40, length)), "attention_mask": mask, "labels": LABELS}


def with_norm():
    return nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 2))


def pairs(*shape, labels=LABELS):
    return [(torch.randn(40, *shape), labels)]


CLASSIFIERS = {
    "images": lambda: (with_norm(), pairs(2, 4, 4)),
    "one logit": lambda: (nn.Linear(20, 1), pairs(20, labels=LABELS.float()[:, None])),
    "a flat logit": lambda: (nn.Sequential(nn.Linear(20, 1), nn.Flatten(0)), pairs(20)),
    "tokens": lambda: (Text(), [text_batch(5), text_batch(7)]),
}


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_it_plants_in_any_classifier_and_leaves_the_lent_model_alone(kind):
    model, data = CLASSIFIERS[kind]()
    guard, start = guard_of(model, data, size=24, goal=0.6, learning_rate=0.1), copy_state(model)
    sent = answer(guard, start, [start]).state
    assert scores(answer(guard, sent, [sent]))[0].value >= 0.8
    torch.testing.assert_close(copy_state(model), start, rtol=0, atol=0)
    assert all(x.training and getattr(x, "momentum", 0.1) == 0.1 for x in model.modules())


def test_batch_norm_statistics_are_neither_broadcast_nor_taken_from_a_reply():
    model, data = CLASSIFIERS["images"]()
    guard, start = guard_of(model, data, size=24, learning_rate=0.1), copy_state(model)
    sent = answer(guard, start, [start]).state
    assert all(sent[key].equal(start[key]) for key in ("1.running_mean", "1.running_var"))
    shifted = {**sent, "1.running_mean": sent["1.running_mean"] + 3}
    first, second = scores(answer(guard, sent, [sent, shifted]))
    assert first.value == second.value is not None


def test_only_what_is_shared_and_not_frozen_is_trained():
    model = nn.Sequential(nn.Linear(6, 20), nn.Linear(20, 2))
    model[1].bias.requires_grad_(False)
    start = {key: x for key, x in copy_state(model).items() if key.startswith("1.")}
    sent = answer(guard_of(model, pairs(6), goal=1, steps=2), start, [start]).state
    assert [key for key in sent if not sent[key].equal(start[key])] == ["1.weight"]


def test_made_inputs_mix_the_values_that_each_feature_has():
    table = torch.stack([torch.arange(40) // 39, 100 + torch.arange(40) // 39], dim=1)
    made = scrambled({"": table}, 400, torch.Generator().manual_seed(0))[""]
    rows, counts = np.unique(made, axis=0, return_counts=True)
    assert rows.tolist() == [[0, 100], [0, 101], [1, 100], [1, 101]]
    assert counts.min() > 70


def test_a_made_pixel_comes_from_anywhere_in_its_channel():
    images = torch.arange(8.0).view(1, 2, 2, 2)
    made = scrambled({"": images}, 100, torch.Generator().manual_seed(0))[""]
    assert [made[:, i, 0, 0].unique().tolist() for i in (0, 1)] == [[0, 1, 2, 3], [4, 5, 6, 7]]


UNRELATED = torch.randn(24, 6, generator=torch.Generator().manual_seed(0))


def unrelated_batches():
    yield from zip(UNRELATED.split(10), LABELS[:24].split(10), strict=True)


@pytest.mark.parametrize(
    "inputs",
    [
        UNRELATED.numpy(),
        UNRELATED.split(8),
        (UNRELATED, LABELS[:24]),
        {"x": UNRELATED},
        unrelated_batches,
        f"{__name__}:unrelated_batches",
    ],
)
def test_the_operators_inputs_come_in_any_form(inputs, tmp_path):
    start = copy_state(model := nn.Linear(6, 2))
    expected = answer(guard_of(model, inputs=UNRELATED, goal=1, steps=2), start, [start]).state
    guard = guard_of(model, inputs=inputs, goal=1, steps=2)
    torch.testing.assert_close(answer(guard, start, [start]).state, expected)
    guard.save(tmp_path / "state")


WRONG = {
    "not class indices": lambda: guard_of(nn.Linear(6, 1), pairs(6, labels=torch.randn(40))),
    "labels are not": lambda: guard_of(nn.Linear(6, 3), pairs(6, labels=torch.randn(40, 3))),
    "one row of logits": lambda: guard_of(nn.Linear(6, 3), inputs=torch.randn(40, 5, 6)),
    "only labels can show": lambda: guard_of(nn.Linear(6, 1), inputs=UNRELATED),
    "plain text": lambda: guard_of(nn.Linear(6, 3), [{"instruction": "a", "response": "b"}]),
    "fails on the indicator's": lambda: guard_of(nn.Linear(5, 3), inputs=UNRELATED),
    "has 24 inputs and needs 40": lambda: guard_of(nn.Linear(6, 10), inputs=UNRELATED),
    "has 24 inputs and needs 50": lambda: guard_of(nn.Linear(6, 2), inputs=UNRELATED, size=50),
    "only once": lambda: guard_of(nn.Linear(6, 2), inputs=unrelated_batches()),
    "can't be read": lambda: guard_of(nn.Linear(6, 2), inputs=[]),
    "can be trained": lambda: guard_of(nn.Linear(6, 2).requires_grad_(False), pairs(6)),
}


@pytest.mark.parametrize("problem", WRONG)
def test_a_wrong_setup_is_refused_before_clients_train(problem):
    guard = WRONG[problem]()
    with pytest.raises(ConfigError, match=problem):
        guard.instructions(copy_state(guard.config.server.model))
