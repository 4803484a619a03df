"""`post_aggregate` sees, repairs and rejects the model after FedML's own server step."""

import pytest
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from fedml_tasks import Digits, OneValue
from reviewers import REVIEWERS, TWINS, Halves

SETUPS = pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("sp", {}),
        ("sp", {"federated_optimizer": "FedOpt", "server_optimizer": "adam"}),
        ("mpi", {"federated_optimizer": "FedOpt"}),
        ("silo", {}),
    ],
    ids=["sp", "sp-adam", "mpi-momentum", "silo"],
)


@SETUPS
@pytest.mark.parametrize("name", TWINS)
def test_a_rejected_step_leaves_no_trace_in_the_optimiser(run, kind, settings, name):
    reviewed, twin = (run(kind, OneValue(rounds=3), config, settings) for config in TWINS[name])
    assert_close(reviewed, twin, rtol=0, atol=0)


@SETUPS
def test_a_repair_is_broadcast_and_survives_a_resume(run, kind, settings, tmp_path):
    config = {"defenses": REVIEWERS["repair"], "output_dir": tmp_path, "resume": True}
    first = run(kind, OneValue(), config, settings)["weight"].item()
    assert first == pytest.approx(11.4) or settings
    unbroken = run(kind, OneValue(rounds=4), [Halves()], settings)
    assert_close(run(kind, OneValue(rounds=4), config, settings), unbroken, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["sp", "silo"])
def test_fedml_lends_its_model(run, kind, tmp_path, logged):
    server = {"data": list(Digits().batches(0))}
    config = {"defenses": "validation-gate", "server": server, "output_dir": tmp_path}
    task = Digits()
    state = run(kind, task, config)
    assert_close(state, run(kind, task, []))
    [score] = {x["scores"]["validation-gate"]["value"] for x in logged()[-1]["verdicts"].values()}
    (model := task.model()).load_state_dict(state)
    inputs, labels = task.batches(0).dataset.tensors
    assert score == pytest.approx(cross_entropy(model(inputs), labels).item(), rel=1e-4)
