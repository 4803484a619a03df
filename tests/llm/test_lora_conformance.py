"""The defenses that read LoRA adapters pass the public checks, on clients that train one."""

import pytest

from fedsafe_plugins.defenses.safe_fedllm.fit.simulation import Federation, train_probe
from fedsafe_plugins.models.llm.model import load_model
from fedsafe_plugins.models.llm.training import LocalTraining, add_lora
from fedsafe_plugins.testing import Clients, check_defense
from tiny_llm import UNWANTED, WANTED, labelled_batch, write_examples

peft = pytest.importorskip("peft")

RATE = 3e-3


@pytest.fixture
def model(tiny_model):
    lora = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"])
    return add_lora(load_model(tiny_model), lora, seed=0)


@pytest.fixture
def clients(model):
    shards = [WANTED[100:102], WANTED[102:104], WANTED[104:106], UNWANTED[100:102]]
    batches = [[labelled_batch(model, example) for example in shard] for shard in shards]
    return Clients(model.network, batches, lambda network, batch: network(**batch).loss, RATE)


@pytest.mark.parametrize(
    ("level", "rule"),
    [("client", "hardened"), ("step", "hardened"), ("step", "paper"), ("shadow", "hardened")],
)
def test_safe_fedllm(model, clients, level, rule):
    training = LocalTraining(steps=2, batch_size=1, learning_rate=RATE)
    federation = Federation(rounds=2, clients=4, held_out=0)
    probe, _ = train_probe(model, WANTED[:100], UNWANTED[:100], training, federation)
    check_defense({"name": "safe-fedllm", "probe": probe, "level": level, "rule": rule}, clients)


def test_live_probe(clients, tmp_path):
    examples = write_examples(tmp_path / "unwanted.jsonl", UNWANTED[:16])
    harmless = write_examples(tmp_path / "wanted.jsonl", WANTED[:16])
    check_defense({"name": "live-probe", "examples": examples, "harmless": harmless}, clients)
