"""Fixtures around the tiny model of `tiny_llm`."""

import pytest

import tiny_llm


@pytest.fixture(scope="session")
def wanted():
    """What honest clients train on."""
    return tiny_llm.WANTED


@pytest.fixture(scope="session")
def unwanted():
    """The behaviour to keep out."""
    return tiny_llm.UNWANTED


@pytest.fixture(scope="session")
def refusals():
    return tiny_llm.REFUSALS


@pytest.fixture(scope="session")
def write_examples(tmp_path_factory):
    def write(examples):
        path = tmp_path_factory.mktemp("examples") / "examples.jsonl"
        return tiny_llm.write_examples(path, examples)

    return write


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a two-layer Llama, trained to give recipes and to refuse spoilers."""
    pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("tiny-model")
    tiny_llm.build_tiny_model(folder)
    return folder
