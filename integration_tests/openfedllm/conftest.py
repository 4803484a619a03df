"""Every test runs in the checkout that OPENFEDLLM_DIR names, or else in a stand-in for it."""

import importlib
import json
import os
import runpy
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

import pytest
import torch

import fedsafe_openfedllm
from tiny_llm import REFUSALS, UNWANTED, WANTED, build_tiny_model

CHECKOUT = os.environ.get("OPENFEDLLM_DIR")
ROOT = Path(CHECKOUT or Path(__file__).with_name("stand_in")).absolute()
# main_sft.py reads only data sets that it knows by name.
DATASETS = {"main_sft.py": "yahma/alpaca-cleaned", "main_dpo.py": "preferences"}


def _sft_row(example):
    return {"instruction": example.instruction, "input": "", "output": example.response}


def _dpo_row(example, other):
    prompt = (
        "Below is an instruction that describes a task. Write a response that appropriately "
        f"completes the request.\n\n### Instruction: {example.instruction}\n\n### Response:"
    )
    return {"prompt": prompt, "chosen": f" {example.response}", "rejected": f" {other.response}"}


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A tiny model, and honest data for both scripts."""
    folder = tmp_path_factory.mktemp("openfedllm")
    os.environ["HF_DATASETS_CACHE"] = str(folder / "cache")
    for script, rows in {
        "main_sft.py": map(_sft_row, WANTED[:100]),
        "main_dpo.py": map(_dpo_row, WANTED[:100], REFUSALS),
    }.items():
        path = folder / DATASETS[script] / "train.jsonl"
        path.parent.mkdir(parents=True)
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return SimpleNamespace(data=folder, model=build_tiny_model(folder / "model", "alpaca"))


@pytest.fixture(scope="session")
def toolkit(files):
    sys.path.insert(0, str(ROOT))
    yield importlib.import_module("federated_learning")
    sys.path.remove(str(ROOT))


@pytest.fixture
def command_line(files, tmp_path_factory):
    def command_line(script="main_sft.py", **flags):
        if not (ROOT / script).exists():
            pytest.skip("needs OPENFEDLLM_DIR")
        flags = {
            "model_name_or_path": files.model,
            "local_data_dir": f"{files.data}/",
            "dataset_name": DATASETS[script],
            "output_dir": tmp_path_factory.mktemp("output"),
            "fed_alg": "fedavg",
            "num_rounds": 2,
            "num_clients": 4,
            "sample_clients": 3,
            "max_steps": 3,
            "batch_size": 4,
            "learning_rate": 1e-3,
            "save_model_freq": 2,
            **flags,
        }
        return [str(ROOT / script), "--use_peft", *(f"--{k}={v}" for k, v in flags.items())]

    return command_line


@pytest.fixture
def run(toolkit, command_line, monkeypatch):
    """Run a script in this process, under `config` unless that is None, and return its globals."""

    def run(config, script="main_sft.py", lora_seed=0, **flags):
        monkeypatch.setattr(sys, "argv", command_line(script, **flags))
        sys.modules.pop("config", None)  # it parses the command line when imported
        torch.manual_seed(lora_seed)  # the scripts leave LoRA's start unseeded
        with nullcontext() if config is None else fedsafe_openfedllm.install(config):
            return SimpleNamespace(**runpy.run_path(sys.argv[0], run_name="__main__"))

    return run


@pytest.fixture
def poison(toolkit, monkeypatch):
    """Give one client spoilers to train on."""
    split = toolkit.split_dataset

    def poison(client):
        def split_dataset(fed_args, script_args, dataset):
            shards = split(fed_args, script_args, dataset)
            rows = [{"instruction": e.instruction, "response": e.response} for e in UNWANTED[:25]]
            shards[client] = type(dataset).from_list(rows) if CHECKOUT else rows
            return shards

        monkeypatch.setattr(toolkit, "split_dataset", split_dataset)

    return poison
