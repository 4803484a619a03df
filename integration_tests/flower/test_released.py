"""What release 0.1.0 saved or showed for Flower keeps working."""

import inspect

import pytest

import fedsafe_flower
from flower_apis import nodes, same
from released import written_by_release


@pytest.mark.parametrize(
    ("kind", "options"), [("FedAvgM", {"server_momentum": 0.9}), ("FedAdam", {})]
)
def test_a_saved_run_goes_on(api, kind, options, tmp_path):
    def run(folder, rounds):
        config = {"defenses": "centered-clip", "output_dir": folder, "resume": True}
        strategy = fedsafe_flower.defend(api.strategy(kind, **options), config)
        return api.run(strategy, nodes(), rounds=rounds)

    folder = written_by_release(f"flower-{api.name}-{kind}", tmp_path, lambda new: run(new, 2))
    assert same(run(folder, 4), run(tmp_path / "unbroken", 4))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("defend", "strategy config names"),
        ("reply_with_evidence", "content msg model batches despite_local_dp"),
        ("recording", "msg model batches optimizer trainer despite_local_dp"),
        ("attach_evidence", "reply evidence despite_local_dp"),
        ("answer", "msg model batches despite_local_dp"),
    ],
)
def test_a_name_takes_the_arguments_that_were_shown(name, arguments):
    wanted = arguments.split()
    assert (
        list(inspect.signature(getattr(fedsafe_flower, name)).parameters)[: len(wanted)] == wanted
    )
