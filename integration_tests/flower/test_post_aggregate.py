"""`post_aggregate` sees, repairs and rejects the model after Flower's own server step."""

import numpy as np
import pytest
from flwr.common import ndarray_to_bytes

from fedsafe_flower import defend
from flower_apis import START, Node, nodes, same
from reviewers import REVIEWERS, TWINS, Halves

OPTIONS = {
    "FedAvg": {},
    "FedAvgM": {"server_momentum": 0.9, "server_learning_rate": 0.5},
    "FedAdam": {"tau": 0.01},
    "FedYogi": {"tau": 0.01},
}


class Echo(Node):
    def train(self, node_id, arrays):
        return list(map(ndarray_to_bytes, arrays)), 10, {}


@pytest.fixture(params=OPTIONS)
def run(api, request):
    def run(config, rounds=4, clients=None):
        strategy = api.strategy(request.param, **OPTIONS[request.param])
        return api.run(defend(strategy, config), clients or nodes(), rounds=rounds)

    return run


@pytest.mark.parametrize("name", TWINS)
def test_a_rejected_step_leaves_no_trace_in_the_optimiser(run, name):
    reviewer, twin = TWINS[name]
    assert same(run(reviewer), run(twin), atol=1e-6)
    assert same(run(reviewer), run([]), atol=1e-6) == (name == "accept")


def test_the_optimiser_goes_on_from_a_repaired_model(run):
    # Clients that change nothing give no step, so only the repairs move the model.
    idle = dict.fromkeys(range(1, 4), Echo())
    for got, start in zip(run([Halves()], 3, idle).arrays, START, strict=True):
        np.testing.assert_allclose(got, start / 8, atol=1e-6)


@pytest.mark.parametrize("name", REVIEWERS)
def test_a_resumed_run_equals_an_unbroken_one(run, name, tmp_path):
    config = {"defenses": REVIEWERS[name], "output_dir": tmp_path, "resume": True}
    run(config, rounds=2)
    assert same(run(config), run(REVIEWERS[name]), atol=1e-6)


def test_a_strategys_own_code_runs_once_and_never_sees_a_blamed_client(api):
    handed, method = [], "aggregate_train" if api.name == "message" else "aggregate_fit"

    def aggregate(self, server_round, replies, *rest):
        handed.append(len(replies))
        return getattr(api.module.FedAvg, method)(self, server_round, replies, *rest)

    own = type("Own", (api.module.FedAvg,), {method: aggregate})
    api.run(defend(api.strategy(own), REVIEWERS["blame"]), nodes())
    assert handed == [8, 7, 7]
