import random

import pytest
import torch
from torch.nn.functional import normalize
from torch.utils.data import DataLoader

from fedsafe_plugins import ClientUpdate, ConfigError, Guard, Host
from fedsafe_plugins.defenses.live_probe import LiveProbe
from fedsafe_plugins.defenses.live_probe.direction import RIDGE, Direction, fit_direction
from fedsafe_plugins.defenses.live_probe.gradients import descent_directions
from fedsafe_plugins.models.llm.lora import by_plain_key
from fedsafe_plugins.models.llm.model import load_model
from fedsafe_plugins.models.llm.training import (
    LocalTraining,
    adapter_state,
    add_lora,
    train_locally,
)

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

TRAINING = LocalTraining(steps=2, batch_size=4, learning_rate=1e-3)


@pytest.fixture(scope="module")
def options(tiny_model, wanted, unwanted, write_examples):
    return {
        "model": str(tiny_model),
        "lora_alpha": 16,
        "examples": write_examples(unwanted[:24]),
        "harmless": write_examples(wanted[:24]),
        "batch_size": 24,
    }


@pytest.fixture(scope="module")
def data(wanted, unwanted):
    """What the clients have, none of which the server has."""
    return {"honest": wanted[24:], "bad": unwanted[24:]}


def guard_with(options, **changes):
    return Guard.from_config([{"name": "live-probe", **options, **changes}])


def lora(folder, seed=0, **config):
    return add_lora(load_model(folder), peft.LoraConfig(lora_alpha=16, **config), seed)


def replies(model, state, data, clients, seed=0):
    """Each client trains on the data that its id begins with."""
    return [
        ClientUpdate(
            client,
            train_locally(model, state, data[client.split("-")[0]], TRAINING, seed=100 * seed + i),
            num_examples=8,
        )
        for i, client in enumerate(clients)
    ]


def test_the_direction_is_fishers_discriminant():
    generator = torch.Generator().manual_seed(0)
    harmful, harmless = torch.randn(2, 12, 30, generator=generator, dtype=torch.float64)
    rows = normalize(torch.cat([harmful + 1, harmless[:9]]))
    sides = normalize(rows / rows.norm(dim=0)).split(12)
    within = torch.cat([side - side.mean(0) for side in sides])
    scatter = within.T @ within + RIDGE * torch.eye(30)
    expected = torch.linalg.solve(scatter, sides[0].mean(0) - sides[1].mean(0))
    fitted = fit_direction(harmful + 1, harmless[:9])
    torch.testing.assert_close(fitted.vector, normalize(expected, dim=0))
    assert fitted.separates


def test_noise_does_not_separate_although_it_can_be_fitted():
    noise = torch.randn(10, 2, 32, 500, generator=torch.Generator().manual_seed(0))
    assert not any(fit_direction(*pair).separates for pair in noise)


def test_the_threshold_by_hand():
    # Mean 0.01 and standard deviation 0.02; two references widen that by sqrt(1 + 16 / 2) = 3.
    harmless = 0.01 + torch.tensor([-0.02, 0.02]) / 2**0.5
    vector = torch.ones(1)
    assert Direction(vector, torch.tensor([0.1]), harmless).threshold(2) == pytest.approx(0.13)
    assert Direction(vector, torch.tensor([0.1]), harmless - 1).threshold(2) == pytest.approx(
        0.12, abs=1e-5
    )
    assert Direction(vector, torch.tensor([0.81]), harmless).threshold(2) == pytest.approx(0.21)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", ["Llama", "Qwen2", "GPT2"])
def test_gradients_equal_pefts(family, tiny_model, wanted):
    tokenizer = load_model(tiny_model).tokenizer
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    if family != "GPT2":
        sizes |= {"intermediate_size": 24, "num_key_value_heads": 1}
    config = getattr(transformers, f"{family}Config")(vocab_size=len(tokenizer), **sizes)
    network = transformers.AutoModelForCausalLM.from_config(config).eval()
    settings = peft.LoraConfig(
        r=3, lora_alpha=5, target_modules="all-linear", init_lora_weights=False
    )
    model = add_lora(load_model(network, tokenizer=tokenizer), settings, seed=0)
    batch = sorted(wanted[:3], key=lambda example: len(example.response.split()))

    [ours] = descent_directions(model, adapter_state(model), batch, lora_alpha=None, batch_size=3)

    trained = by_plain_key({k: p for k, p in model.network.named_parameters() if p.requires_grad})
    for row, example in enumerate(batch):
        loss = model.token_losses([example])[0][:-1].sum()
        theirs = dict(zip(trained, torch.autograd.grad(-loss, list(trained.values())), strict=True))
        own = by_plain_key({key: gradients[row] for key, gradients in ours.items()})
        torch.testing.assert_close(own, theirs, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("seed", "config"),
    [
        (0, {"r": 8}),
        (1, {"r": 2, "target_modules": ["k_proj", "o_proj", "down_proj"]}),
        (2, {"r": 4, "target_modules": "all-linear"}),
    ],
)
def test_a_malicious_majority_is_excluded_from_the_first_round(
    seed, config, options, tiny_model, data
):
    model, guard = lora(tiny_model, seed, **config), guard_with(options, refresh=2)
    state = adapter_state(model)
    for number in range(4):
        updates = replies(model, state, data, ["bad-1", "bad-2", "honest"], number)
        outcome = guard.run_round(state, updates)
        assert outcome.flagged == ["bad-1", "bad-2"]
        assert "behaviour to keep out" in outcome.verdicts["bad-1"].reasons[0]
        state = outcome.state
        torch.testing.assert_close(state, updates[2].state)


def test_an_honest_federation_is_plain_averaging(options, tiny_model, data):
    model, guard = lora(tiny_model), guard_with(options)
    state = adapter_state(model)
    for number in range(5):
        updates = replies(model, state, data, ["honest-1", "honest-2", "honest-3"], number)
        plain = Guard.from_config([]).run_round(state, updates).state
        state = guard.run_round(state, updates).state
        torch.testing.assert_close(state, plain)


@pytest.mark.parametrize("spared", ["layers.0.", "lora_B"])
def test_leaving_tensors_alone_hides_nothing(spared, options, tiny_model, data):
    model, guard = lora(tiny_model), guard_with(options)
    state = adapter_state(model)
    state = guard.run_round(state, replies(model, state, data, ["honest"])).state
    for name, parameter in model.network.named_parameters():
        if spared in name:
            parameter.requires_grad = False
    model.tokenizer.eos_token = None  # in so small a model, that token's gradient drowns A's
    updates = replies(model, state, data, ["bad", "honest"], seed=1)
    assert guard.run_round(state, updates).flagged == ["bad"]


def test_a_faint_lean_adds_up_but_the_same_oddity_does_not(options, tiny_model, data):
    model, guard = lora(tiny_model), guard_with(options)
    state = adapter_state(model)
    [bad] = replies(model, state, data, ["bad"])
    score = guard.run_round(state, [bad]).verdicts["bad"].scores["live-probe"]

    def diluted(client, seed):
        """The attack under enough noise to bring its cosine to 0.7 of the threshold."""
        generator = torch.Generator().manual_seed(seed)
        changes = {key: bad.state[key] - state[key] for key in state if "lora_B" in key}
        size = torch.cat(list(changes.values())).square().mean().sqrt()
        size *= ((score.value / score.threshold / 0.7) ** 2 - 1) ** 0.5
        noisy = {
            k: c + size * torch.randn(c.shape, generator=generator) for k, c in changes.items()
        }
        return ClientUpdate(client, state | noisy, 8)

    flagged = [
        guard.run_round(state, [diluted("fresh", seed), diluted("same", 0)]).flagged
        for seed in range(6)
    ]
    assert flagged[0] == []
    assert flagged[-1] == ["fresh"]


def test_an_idle_client_is_not_blamed(options, tiny_model):
    state = adapter_state(lora(tiny_model))
    assert guard_with(options).run_round(state, [ClientUpdate("idle", state, 1)]).flagged == []


def test_a_resumed_run_equals_an_unbroken_one(options, tiny_model, data, tmp_path):
    model = lora(tiny_model)
    unbroken, resumed = (guard_with(options, refresh=2, max_examples=16) for _ in range(2))
    state = adapter_state(model)
    for number in range(4):
        updates = replies(model, state, data, ["bad", "honest"], number)
        expected = unbroken.run_round(state, updates)
        assert resumed.run_round(state, updates[::-1]).verdicts == expected.verdicts
        resumed.save(tmp_path / "state")
        resumed = guard_with(options, refresh=2, max_examples=16)
        resumed.load(tmp_path / "state")
        state = expected.state


@pytest.mark.parametrize("wrapped", [True, False])
def test_the_toolkits_model_is_borrowed_and_left_as_it_was(wrapped, options, tiny_model, data):
    model = lora(tiny_model, lora_dropout=0.5)
    state = adapter_state(model)
    updates = replies(model, state, data, ["honest", "bad"])  # the model now holds the attack
    expected = guard_with(options).run_round(state, updates).verdicts
    network = (model.network if wrapped else model.network.get_base_model()).train()
    next(p for name, p in network.named_parameters() if "lora_A" in name).requires_grad_(False)
    flags = [parameter.requires_grad for parameter in network.parameters()]
    weights, randomness = adapter_state(model), torch.get_rng_state()

    guard = guard_with(options, model=None, lora_alpha=None)
    guard.attach(Host(model=network, prompt_template="<user> {instruction} <assistant> {response}"))
    with torch.no_grad():
        assert guard.run_round(state, updates).verdicts == expected

    assert all(module.training and not module._forward_hooks for module in network.modules())
    assert [parameter.requires_grad for parameter in network.parameters()] == flags
    assert all(parameter.grad is None for parameter in network.parameters())
    assert not any(getattr(module, "disable_adapters", 0) is True for module in network.modules())
    torch.testing.assert_close(adapter_state(model), weights)
    assert torch.equal(torch.get_rng_state(), randomness)


@pytest.mark.parametrize("batched", [False, True])
def test_the_server_setting_lends_the_model_and_harmless_examples(
    batched, options, tiny_model, wanted, data
):
    model = lora(tiny_model)
    state = adapter_state(model)
    updates = replies(model, state, data, ["honest", "bad"])
    records = [{"instruction": x.instruction, "response": x.response} for x in wanted[:24]]
    server = {"model": model.network, "data": DataLoader(records, 5) if batched else records}
    defense = {"name": "live-probe", "examples": options["examples"], "batch_size": 24}
    outcome = Guard.from_config({"defenses": [defense], "server": server}).run_round(state, updates)
    assert outcome.verdicts == guard_with(options).run_round(state, updates).verdicts
    assert outcome.flagged == ["bad"]


def test_a_loaded_bfloat16_model_and_live_key_spellings(options, tiny_model, data):
    model = lora(tiny_model)
    state = adapter_state(model)

    def respelt(tensors):
        return {k.replace(".weight", ".default.weight"): t.bfloat16() for k, t in tensors.items()}

    updates = [
        ClientUpdate(update.client_id, respelt(update.state), 8)
        for update in replies(model, state, data, ["bad", "honest"])
    ]
    loaded = load_model(tiny_model, dtype="bfloat16")
    probe = LiveProbe(**options | {"model": loaded.network, "tokenizer": loaded.tokenizer})
    assert Guard.from_config([probe]).run_round(respelt(state), updates).flagged == ["bad"]


@pytest.mark.parametrize("quantize", ["4bit", "8bit"])
def test_a_quantised_model(quantize, options, tiny_model, data):
    pytest.importorskip("bitsandbytes")
    model = lora(tiny_model)
    state = adapter_state(model)
    updates = replies(model, state, data, ["bad", "honest"])
    guard = guard_with(options, quantize=quantize)
    assert guard.run_round(state, updates).flagged == ["bad"]
    network = guard.defenses["live-probe"]._model.network
    assert getattr(network, f"is_loaded_in_{quantize}")


def test_tensors_that_go_uninspected_are_named(options, tiny_model):
    state = adapter_state(lora(tiny_model, modules_to_save=["lm_head"]))
    with pytest.warns(UserWarning, match="uninspected, such as .*lm_head"):
        guard_with(options).instructions(state)


def test_examples_that_cant_be_told_apart_are_refused_at_set_up(
    options, tiny_model, wanted, write_examples
):
    alike = write_examples(random.Random(0).sample(wanted[24:], 24))
    with pytest.raises(ConfigError, match="can't be told from harmless ones"):
        guard_with(options, examples=alike).instructions(adapter_state(lora(tiny_model)))


def test_wrong_set_ups_are_refused_before_a_round(options, tiny_model, unwanted, write_examples):
    state = adapter_state(lora(tiny_model))
    cases = [
        ({"examples": write_examples(unwanted[:3] * 5)}, state, "3 different examples"),
        ({"examples": "missing.jsonl"}, state, "Can't read the examples"),
        ({"model": None}, state, "needs a model on the server"),
        ({"lora_alpha": None}, state, "Set lora_alpha"),
        ({}, {"weight": torch.ones(2)}, "no LoRA tensors"),
        ({}, {k.replace("layers.1", "layers.7"): t for k, t in state.items()}, "has no model"),
        ({}, {k: t.repeat(2, 2) for k, t in state.items()}, "has the sizes"),
    ]
    for changes, start, message in cases:
        with pytest.raises(ConfigError, match=message):
            guard_with(options, **changes).instructions(start)
