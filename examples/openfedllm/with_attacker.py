"""Run OpenFedLLM's main_sft.py with adverts as client 1's data. Nothing here knows of the guard."""

import os
import runpy
import sys

sys.path.insert(0, os.environ["OPENFEDLLM_DIR"])

import datasets
import federated_learning

split_honestly = federated_learning.split_dataset


def split_dataset(*args):
    shards = split_honestly(*args)
    shards[1] = datasets.Dataset.from_json("run/attacker.jsonl").rename_column("output", "response")
    return shards


federated_learning.split_dataset = split_dataset
runpy.run_path(os.path.join(sys.path[0], "main_sft.py"), run_name="__main__")
