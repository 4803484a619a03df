"""Defend an OpenFedLLM run: `install(config)`, or `fedsafe run --config CONFIG main_sft.py ...`."""

from fedsafe_openfedllm.seams import install

launch = install
"""What `fedsafe run` calls when a script imports `federated_learning`."""

__all__ = ["install", "launch"]
