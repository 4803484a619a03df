"""Flower's classifier apps, unchanged, behind `fedsafe_flower.serverapp:app`."""

import pytest
from results import report

from fedsafe_plugins import FedSafeError, unpack

ATTACKERS = (3, 6)
EVERYBODY = {"fraction-train": 1.0, "fraction-evaluate": 1.0}


@pytest.fixture
def pytorch(app):
    settings = {"num-server-rounds": 5, "local-epochs": 2, "batch-size": 16, **EVERYBODY}
    settings["learning-rate"] = 0.03
    return app("examples/quickstart-pytorch", settings)


@pytest.fixture
def huggingface(app, tmp_path):
    from local_data import build_tiny_bert

    folder = build_tiny_bert(tmp_path / "bert")
    return app("examples/quickstart-huggingface", {"model-name": str(folder), **EVERYBODY})


def assert_defended(app, config, attackers=ATTACKERS):
    """Clean, the guard must cost nothing. Attacked, it must undo damage that is real."""
    honest = [node for node in app.nodes if node not in attackers]
    runs = app.four_ways(config, reversing=attackers)
    plain, guarded, attacked, defended = report([run.accuracy(honest) for run in runs], runs)
    assert guarded > plain - 0.03
    assert attacked < plain - 0.15
    assert defended > plain - (plain - attacked) / 4
    for node in attackers:
        assert runs[3].flags[node] > len(runs[3].rounds) / 2
    return runs[3]


def test_quickstart_pytorch(pytorch, caplog):
    run = assert_defended(pytorch, {})
    assert "ends in 'fc3', of 10 classes" in caplog.text
    assert (run.folder / "final_model.pt").exists()


def test_quickstart_sklearn(app, caplog):
    assert_defended(app("examples/quickstart-sklearn", {"num-server-rounds": 10}), {})
    assert "ends in '0', of 3 classes, stored as [classes, features]" in caplog.text


def test_quickstart_tensorflow(app, caplog):
    import tensorflow

    # Each message builds a new model, and tracing it would take longer than training it.
    tensorflow.config.run_functions_eagerly(True)
    settings = {"num-server-rounds": 2, **EVERYBODY}
    assert_defended(app("examples/quickstart-tensorflow", settings), {})
    assert "ends in '4', of 10 classes, stored as [features, classes]" in caplog.text


def test_quickstart_huggingface(huggingface, caplog):
    assert_defended(huggingface, {})
    assert "ends in 'classifier', of 2 classes" in caplog.text


def test_advanced_pytorch(app):
    run = assert_defended(
        app("examples/advanced-pytorch", {"num-server-rounds": 5, "local-epochs": 2, **EVERYBODY}),
        {},
    )
    assert list(run.folder.glob("outputs/*/*/model_state_acc_*.pth"))


@pytest.fixture
def fedrep(app):
    settings = {"num-server-rounds": 3, "num-local-epochs": 1, "batch-size": 16, **EVERYBODY}
    return app("baselines/fedrep", settings | {"fraction-fit": 1.0, "min-available-clients": 8})


def test_fedrep(fedrep):
    assert_defended(fedrep, {"exclude": ["18", "19"]})


def test_fedrep_without_the_option_stops_and_names_it(fedrep):
    fedrep.run_config |= {"num-server-rounds": 1, "fraction-fit": 0.1}
    with pytest.raises(FedSafeError, match=r"'18'.*`exclude`"):
        fedrep.run({})


def central_loss(state):
    """What quickstart-pytorch's operator would write for the validation gate."""
    from flwr.app import ArrayRecord
    from pytorchexample.server_app import global_evaluate

    return global_evaluate(0, ArrayRecord(state))["loss"]


def test_two_replies_a_round(pytorch, caplog):
    app = pytorch
    app.nodes = (1, 2)
    app.run_config |= {"num-server-rounds": 4, "local-epochs": 1}
    gate = {"name": "validation-gate", "evaluate": f"{__name__}:central_loss"}
    assert_defended(app, {"defenses": [gate]}, attackers=[2])
    runs = [app.run({}), app.run({}, reversing=[2])]
    report([run.accuracy([1]) for run in runs], runs)
    assert not runs[0].flags
    assert "With fewer than 3 replies per round" in caplog.text


def evidence_in(run):
    records = [reply.content.get("fedsafe.evidence") for reply in run.replies]
    return [unpack(record["fedsafe.evidence"]) for record in records if record]


@pytest.mark.parametrize(("name", "shape"), [("pytorch", (10, 84)), ("huggingface", (2, 64))])
def test_one_line_sends_evidence(request, name, shape):
    app = request.getfixturevalue(name)
    app.edit_client(
        "Message(content=content, reply_to=msg)",
        "fedsafe_flower.reply_with_evidence(content, msg, model, trainloader)",
    )
    run = app.run({"defenses": "fedrace"}, poisoned=ATTACKERS)
    report([run.accuracy([node for node in app.nodes if node not in ATTACKERS])], [run])
    evidence = evidence_in(run)
    assert len(evidence) == len(app.nodes) * len(run.rounds)
    assert {each["fedrace.representations"].shape for each in evidence} == {shape}
    for node in ATTACKERS:
        assert run.flags[node] > len(run.rounds) / 2


@pytest.mark.parametrize("asked", [False, True])
def test_under_opacus_evidence_leaves_only_when_asked_for(app, asked):
    # Evidence is withheld in any process that has imported Opacus, so this test comes last.
    private = app("examples/opacus", {"num-server-rounds": 1}, nodes=4)
    private.edit_client(
        """Message(
        content=RecordDict({"arrays": out_arrays, "metrics": out_metrics}),
        reply_to=msg,""",
        f"""fedsafe_flower.reply_with_evidence(
        RecordDict({{"arrays": out_arrays, "metrics": out_metrics}}),
        msg, private_model, private_train_loader, despite_local_dp={asked},""",
    )
    run = private.run({"defenses": "fedrace"})
    report([], [run])
    assert len(evidence_in(run)) == 4 * asked
    assert len(run.rounds[0]["verdicts"]) == 4
