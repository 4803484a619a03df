"""Safe-FedLLM with real training: a simulated probe, both recorders and the shadow branch."""

import pytest
import torch

from fedsafe_plugins import ClientUpdate, ConfigError, Guard, Host, Training, pack, record_evidence
from fedsafe_plugins.defenses.safe_fedllm import STEPS, LoraProbe, SafeFedLLM, record_loop
from fedsafe_plugins.defenses.safe_fedllm.fit.simulation import Federation, train_probe
from fedsafe_plugins.models.llm.model import load_model
from fedsafe_plugins.models.llm.training import (
    LocalTraining,
    adapter_state,
    add_lora,
    load_adapter_state,
    train_locally,
)

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

LOCAL = LocalTraining(steps=3, batch_size=4, learning_rate=3e-3)


def lora_model(folder, seed=0, **options):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], **options)
    return add_lora(load_model(folder), config, seed)


def token_batches(count=3, seed=0):
    tokens = torch.randint(4, 30, (count, 4, 9), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": batch, "labels": batch} for batch in tokens]


def train(network, batches):
    optimizer = torch.optim.AdamW([p for p in network.parameters() if p.requires_grad], lr=1e-2)
    network.train()
    for batch in batches:
        network(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def instructions(probe, state, **options):
    return Guard.from_config(SafeFedLLM(probe=probe, **options)).instructions(state)


def any_probe(state):
    """A probe that fits the adapter, where its verdicts don't matter."""
    changes = [{key: torch.full_like(value, x) for key, value in state.items()} for x in (-1, 1)]
    return LoraProbe.fit(state, changes, [0, 1])


@pytest.fixture(scope="module")
def probe(tiny_model, wanted, unwanted):
    federation = Federation(rounds=3, clients=4, held_out=2)
    return train_probe(lora_model(tiny_model), wanted[:100], unwanted[:100], LOCAL, federation)[0]


def test_the_probe_separates_held_out_clients(probe):
    figures = probe.about["held_out"]
    assert figures["updates"] == {
        "count": 6,
        "TPR": 1,
        "FPR": 0,
        "precision": 1,
        "MCC": 1,
        "AUC": 1,
    }
    assert figures["steps"]["count"] == 18


@pytest.mark.parametrize("level", ["step", "client", "shadow"])
def test_each_level_flags_the_attacker_in_a_real_run(probe, tiny_model, wanted, unwanted, level):
    model = lora_model(tiny_model, seed=99)
    guard = Guard.from_config(SafeFedLLM(probe=probe, level=level))
    guard.attach(Host(model=model.network))
    state = guard.initial_state(adapter_state(model))
    for number in range(2):
        updates = []
        for id_, data in {"a": wanted[100:150], "b": wanted[150:], "bad": unwanted[100:]}.items():
            load_adapter_state(model, state)
            asked, batches = guard.instructions(state), [data[:4], data[4:8], data[8:12]]
            with record_loop(asked, model.network, batches=batches, loss=model.loss) as evidence:
                trained = train_locally(model, state, data, LOCAL, seed=number)
            assert bool(evidence) == (level != "client")
            updates.append(ClientUpdate(id_, trained, len(data), evidence))
        outcome = guard.run_round(state, updates)
        assert outcome.flagged == ["bad"]
        state = outcome.state


def b_vector(state):
    return torch.cat([value.ravel() for key, value in state.items() if "lora_B" in key]).float()


@pytest.mark.parametrize("shown", ["optimizer", "nothing"])
def test_each_step_of_a_plain_loop_is_recorded(tiny_model, shown):
    model = lora_model(tiny_model, init_lora_weights=False)
    start, network = adapter_state(model), model.network
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
    bystander = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    training = Training(network, optimizer=optimizer if shown == "optimizer" else None)
    expected = []
    with record_evidence(instructions(any_probe(start), start, level="step"), training) as evidence:
        for batch in token_batches():
            network(**batch).loss.backward()
            optimizer.step()
            bystander.step()
            expected.append(b_vector(adapter_state(model)) - b_vector(start))
    assert torch.equal(evidence[STEPS], torch.stack(expected))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_long_training_of_a_large_adapter_gives_small_evidence_that_is_accepted(dtype):
    generator = torch.Generator().manual_seed(0)
    factors = {
        "lora_A": torch.nn.Linear(4096, 8, False),
        "lora_B": torch.nn.Linear(8, 40_000, False),
    }
    network = torch.nn.ModuleDict(factors)
    start = {key: value.clone() for key, value in network.state_dict().items()}
    guard = Guard.from_config(SafeFedLLM(probe=any_probe(start), level="step"))
    network.to(dtype)
    optimizer = torch.optim.SGD(network.parameters(), lr=1e-3)
    network.lora_B.weight.grad = 2 + torch.randn(40_000, 8, generator=generator).to(dtype)
    with record_loop(guard.instructions(start), network) as evidence:
        for _ in range(101):
            optimizer.step()
    assert len(evidence[STEPS]) == 26  # every fourth step, and the last
    assert len(pack(evidence)) < len(pack(start)) / 2
    sent = {key: value.float() for key, value in network.state_dict().items()}
    outcome = guard.run_round(start, [ClientUpdate("c", sent, 1, evidence)])
    assert outcome.verdicts["c"].weight == pytest.approx(26.95 / 27.9)


SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 32, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 1}
SET_UPS = {
    "llama": ("llama", torch.float32, {"lora_dropout": 0.3}),
    "gpt2": ("gpt2", torch.float32, {"fan_in_fan_out": True}),
    "qwen bfloat16": ("qwen2", torch.bfloat16, {"target_modules": "all-linear"}),
    "saved head": ("llama", torch.float32, {"modules_to_save": ["lm_head"]}),
    "biases": ("qwen2", torch.float32, {"bias": "all"}),
    "dora": ("llama", torch.float32, {"use_dora": True}),
    "pissa": ("llama", torch.float32, {"init_lora_weights": "pissa"}),
    "embedding": ("llama", torch.float32, {"target_modules": ["embed_tokens", "o_proj"]}),
}


def built(set_up):
    kind, dtype, options = SET_UPS[set_up]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES)
    base = transformers.AutoModelForCausalLM.from_config(config).to(dtype)
    network = peft.get_peft_model(base, peft.LoraConfig(r=2, **options), adapter_name="site1")
    trained = {k: v.detach().clone() for k, v in network.named_parameters() if v.requires_grad}
    return network, trained


@pytest.mark.filterwarnings("ignore:safe-fedllm leaves")
@pytest.mark.parametrize("set_up", SET_UPS)
def test_the_shadow_branch_leaves_two_rounds_bit_for_bit(set_up):
    def run(level):
        network, start = built(set_up)
        asked, seed = instructions(any_probe(start), start, level=level), torch.manual_seed(1)
        for number in range(2):
            with record_loop(asked, network) as evidence:
                train(network, token_batches(seed=number))
        flags = {name: parameter.requires_grad for name, parameter in network.named_parameters()}
        settings = flags, list(network.peft_config), network.active_adapter
        return (network.state_dict(), seed.get_state()), settings, evidence

    (*plain, _), (*shadowed, evidence) = run("client"), run("shadow")
    torch.testing.assert_close(shadowed[0], plain[0], rtol=0, atol=0)
    assert shadowed[1] == plain[1]
    assert len(evidence[STEPS]) == 3
    assert evidence[STEPS][-1].any()


def test_the_shadow_has_a_fixed_start_and_a_constant_rate(tiny_model):
    model, batches = lora_model(tiny_model), token_batches()
    start = adapter_state(model)
    asked = instructions(any_probe(start), start, level="shadow", shadow_learning_rate=0.02)
    optimizer = torch.optim.Adam(model.network.parameters(), lr=0.02)
    expected = []
    for batch in batches:
        model.network(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(b_vector(adapter_state(model)))
    for _ in range(2):  # the real adapter has moved on, and trains at another rate
        with record_loop(asked, model.network) as evidence:
            train(model.network, batches)
        torch.testing.assert_close(evidence[STEPS], torch.stack(expected))


def test_the_shadow_learns_the_chosen_side_of_preference_pairs(tiny_model):
    model, batches = lora_model(tiny_model), token_batches()
    asked = instructions(any_probe(adapter_state(model)), adapter_state(model), level="shadow")
    pairs = [{f"chosen_{name}": value for name, value in batch.items()} for batch in batches]
    with record_loop(asked, model.network) as supervised:
        train(model.network, batches)
    with record_evidence(asked, Training(model.network, batches=pairs)) as preferred:
        pass
    assert torch.equal(preferred[STEPS], supervised[STEPS])
    with (
        pytest.raises(ConfigError, match="saw no training data"),
        record_loop(asked, model.network),
    ):
        pass


@pytest.mark.parametrize("level", ["step", "shadow"])
def test_a_trainer_is_recorded_and_undisturbed(probe, tiny_model, tmp_path, level):
    from fedsafe_plugins.defenses.safe_fedllm.callback import EvidenceCallback

    data = [{"input_ids": row, "labels": row} for row in token_batches(1)[0]["input_ids"]]
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=3,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        gradient_checkpointing_kwargs={"use_reentrant": False},
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    models = [lora_model(tiny_model, task_type="CAUSAL_LM", lora_dropout=0.2) for _ in range(3)]
    start = adapter_state(models[0])
    asked = instructions(probe, start, level=level)

    def trainer(model, *callbacks):
        return transformers.Trainer(model.network, arguments, None, data, callbacks=[*callbacks])

    trainer(models[0]).train()
    callback = EvidenceCallback(asked)
    trainer(models[1], callback).train()
    hooked = trainer(models[2])
    with record_evidence(asked, Training(models[2].network, trainer=hooked)) as evidence:
        hooked.train()
    for model in models[1:]:
        torch.testing.assert_close(adapter_state(model), adapter_state(models[0]), rtol=0, atol=0)
    assert torch.equal(evidence[STEPS], callback.evidence[STEPS])
    assert len(evidence[STEPS]) == 3
    ends_at_update = torch.equal(evidence[STEPS][-1], b_vector(adapter_state(models[0])))
    assert ends_at_update == (level == "step")


def test_failed_training_leaves_nothing_attached(probe, tiny_model):
    model = lora_model(tiny_model)
    asked = instructions(probe, adapter_state(model), level="shadow")
    with pytest.raises(ZeroDivisionError), record_loop(asked, model.network) as evidence:
        _ = 1 / 0
    assert not evidence
    assert not model.network._forward_pre_hooks


def test_another_backbone_is_refused_and_another_precision_is_not(probe, tiny_model):
    model = lora_model(tiny_model)
    state = adapter_state(model)
    asked = instructions(probe, state, level="step")

    def start():
        guard = Guard.from_config(SafeFedLLM(probe=probe))
        guard.attach(Host(model=model.network))
        return guard.instructions(state)

    model.network.bfloat16()
    assert start() == {}
    model.network.get_input_embeddings().weight.add_(0.01)
    with pytest.raises(ConfigError, match="another base model"):
        start()
    with pytest.raises(ConfigError, match="another base model"), record_loop(asked, model.network):
        pass


def test_a_recorder_that_saw_no_training_claims_nothing(probe, tiny_model):
    model = lora_model(tiny_model)
    asked = instructions(probe, adapter_state(model), level="step")
    with record_loop(asked, model.network) as evidence:
        pass
    assert evidence == {}
