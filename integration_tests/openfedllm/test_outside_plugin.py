"""The example plugin, installed with pip, works in OpenFedLLM with no change to this project."""

import torch

from fedsafe_openfedllm import install
from openfedllm_rounds import ServerLoop
from outside_plugin import install_example


def test_it_fences_off_the_outlier(toolkit, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(install_example(tmp_path))
    with install("norm-fence"):
        server = ServerLoop(toolkit, "fedavg", {"w": torch.zeros(1)}, [10] * 5)
        state = server.step([{"w": torch.tensor([value])} for value in (1.0, 2.0, 4.0, 7.0, 100.0)])
    assert state["w"] == 3.5
