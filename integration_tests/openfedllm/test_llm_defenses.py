"""Safe-FedLLM and the live probe stop a client that trains on spoilers, in the real loop."""

import pytest
from click.testing import CliRunner
from torch.testing import assert_close

from fedsafe_plugins.cli import main
from openfedllm_rounds import Given
from recorded_rounds import read_verdicts
from tiny_llm import UNWANTED, WANTED, write_examples

ATTACKER = 1
DEFENSES = ["step", "client", "shadow", "live-probe"]


@pytest.fixture(scope="module")
def defenses(files):
    """The operator's set-up, from examples that no client has."""
    wanted = write_examples(files.data / "wanted.jsonl", WANTED[100:])
    unwanted = write_examples(files.data / "unwanted.jsonl", UNWANTED[100:])
    probe = files.data / "probe.safetensors"
    paths = ["--model", files.model, "--benign", wanted, "--malicious", unwanted, "-o", probe]
    training = "--template alpaca --steps 3 --batch-size 4 --learning-rate 1e-3 --rounds 3 --seed 5"
    arguments = ["probe", "train", *map(str, paths), *training.split()]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return {
        **{
            level: {"name": "safe-fedllm", "probe": probe, "level": level} for level in DEFENSES[:3]
        },
        "live-probe": {"name": "live-probe", "examples": unwanted, "harmless": wanted},
    }


def flagged(folder):
    return [
        key[:2] for key, value in read_verdicts(folder).items() if key[-1] == "flagged" and value
    ]


@pytest.mark.parametrize("name", DEFENSES)
@pytest.mark.parametrize("algorithm", ["fedavg", "scaffold"])
def test_only_the_attacker_is_flagged(run, poison, defenses, name, algorithm, tmp_path):
    poison(ATTACKER)
    run({"defenses": [defenses[name]], "output_dir": tmp_path}, fed_alg=algorithm)
    assert flagged(tmp_path) == [(1, str(ATTACKER)), (2, str(ATTACKER))]


def test_the_live_probe_ends_with_the_model_that_leaves_the_attacker_out(run, poison, defenses):
    poison(ATTACKER)
    without = run(Given(weights={ATTACKER: 0})).global_dict
    assert_close(run([defenses["live-probe"]]).global_dict, without, rtol=0, atol=0)


@pytest.mark.parametrize("name", DEFENSES)
@pytest.mark.parametrize("script", ["main_sft.py", "main_dpo.py"])
def test_monitoring_leaves_training_bit_for_bit(run, defenses, name, script, tmp_path):
    # Monitor mode installs no start, so the script has to draw the probe's own.
    config = {"defenses": [defenses[name]], "mode": "monitor", "output_dir": tmp_path}
    watched = run(config, script, lora_seed=5)
    assert_close(watched.global_dict, run(None, script, lora_seed=5).global_dict, rtol=0, atol=0)
    verdicts = read_verdicts(tmp_path)
    assert [value for key, value in verdicts.items() if key[-1] == "status"] == ["judged"] * 6
