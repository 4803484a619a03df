"""Every built-in strategy: neutral settings change nothing, and active ones take effect."""

from importlib.metadata import version

import numpy as np
import pytest

from fedsafe_flower import defend
from fedsafe_plugins import ConfigError, FedSafeError, Plugin, Score, SkipRound, hookimpl
from flower_apis import APIS, START, Node, Watch, nodes, same

AVERAGING = {
    "FedAvg": {},
    "FedProx": {"proximal_mu": 0.1},
    "FedAvgM": {"server_momentum": 0.9, "server_learning_rate": 0.5},
    "FedAdagrad": {"tau": 0.01},
    "FedAdam": {"tau": 0.01},
    "FedYogi": {"tau": 0.01},
}
OPTIONS = {
    "message": {
        **AVERAGING,
        "FedMedian": {},
        "FedTrimmedAvg": {},
        "Krum": {"num_malicious_nodes": 1},
        "MultiKrum": {"num_malicious_nodes": 1, "num_nodes_to_select": 4},
        "Bulyan": {"num_malicious_nodes": 1},
        "QFedAvg": {"client_learning_rate": 0.1},
    },
    "older": {
        **AVERAGING,
        "FedOpt": {},
        "FaultTolerantFedAvg": {},
        "FedMedian": {},
        "FedTrimmedAvg": {},
        "Krum": {"num_malicious_clients": 1, "num_clients_to_keep": 4},
        "Bulyan": {"num_malicious_clients": 1, "to_keep": 0},
        "QFedAvg": {},
    },
}
MEANS = {*AVERAGING, "FedOpt", "FaultTolerantFedAvg"}
CASES = [(api, kind) for api in OPTIONS for kind in OPTIONS[api] if hasattr(APIS[api].module, kind)]


class Weigh(Plugin):
    weights: dict

    @hookimpl
    def score_clients(self):
        return {id_: Score(weight) for id_, weight in self.weights.items()}


class SkipFirst(Plugin):
    @hookimpl
    def score_clients(self, round):
        if round.number == 1:
            raise SkipRound("not yet")


class Case:
    def __init__(self, api, kind):
        self.api, self.kind = APIS[api], kind

    def __call__(self, config=None, clients=None, start=START, rounds=3):
        options = OPTIONS[self.api.name][self.kind]
        strategy = self.api.strategy(self.kind, start, **options)
        if config is not None:
            defend(strategy, config)
        return self.api.run(strategy, clients or nodes(9), start, rounds)


@pytest.fixture(params=CASES, ids="-".join)
def run(request):
    return Case(*request.param)


def test_the_matrix_has_every_built_in_strategy(api):
    kinds = {name for name, kind in vars(api.module).items() if isinstance(kind, type)}
    elsewhere = ("Differential", "DPFedAvg", "FedXgb", "FedAvgAndroid", "Strategy", "Result")
    assert {kind for kind in kinds if not kind.startswith(elsewhere)} <= OPTIONS[api.name].keys()


def test_screening_alone_equals_the_unwrapped_run(run):
    plain, defended = run(), run([])
    assert same(plain, defended)
    assert [x.dtype for x in defended.arrays] == [x.dtype for x in START]
    figures = {f"fedsafe-{name}": 0 for name in ("flagged", "watched", "lost", "skipped")}
    assert defended.train == pytest.approx(plain.train | figures)
    assert defended.evaluate == pytest.approx(plain.evaluate)


def test_excluding_a_client_equals_its_absence(run):
    # Enough alike to sway even Krum, unless they are left out.
    ring = dict.fromkeys(range(8, 17), Node(lambda _: [x + np.float32(0.01) for x in START]))
    defended = run([Weigh(weights=dict.fromkeys(map(str, ring), 0))], nodes(7) | ring, rounds=1)
    assert same(defended, run(None, nodes(7), rounds=1))
    assert not same(defended, run(None, nodes(7) | ring, rounds=1))
    assert defended.train["fedsafe-flagged"] == 9


def test_a_low_weight_takes_effect(run):
    # A mean weighs the client down; a rule of the strategy's own loses it.
    expected = nodes(9, n2=Node(count=3), n6=Node(count=4))
    if run.kind not in MEANS:
        del expected[2], expected[6]
    assert same(run([Weigh(weights={"2": 0.25, "6": 0.25})]), run(None, expected))


def test_clipping_takes_effect(run):
    assert not same(run([{"name": "norm-clip", "max_norm": 0.01}]), run())


def test_a_listed_rule_is_applied_or_refused(run):
    near, far = (nodes(9, n1=Node(lambda xs, by=by: [x - by for x in xs])) for by in (5, 500))
    if run.kind in MEANS:
        assert same(run("median", near), run("median", far))
        assert not same(run("median", near), run([], near), atol=0.01)
    else:
        with pytest.raises(ConfigError, match="runs its own"):
            run("median")


def test_a_skipped_round_keeps_the_model_and_the_run_goes_on(run):
    watch = Watch()
    result = run([SkipFirst(), watch], rounds=2)
    assert [outcome.skipped for outcome in watch.outcomes] == [True, False]
    # FedAdam corrects its bias by the round's number.
    assert same(result, run(rounds=1), atol=0.02 if run.kind == "FedAdam" else 2e-5)


def test_integer_buffers_stay_integers(run):
    adaptive = run.api.name == "message" and run.kind in ("FedAdagrad", "FedAdam", "FedYogi")
    if adaptive and version("flwr").startswith("1.21."):
        pytest.skip("these raise on any 0-d array, guarded or not")
    result = run([], start=[*START, np.array(0)])
    assert result.arrays[2].dtype == np.int64
    assert result.arrays[2].shape == ()
    assert result.arrays[2] == 15
    assert result.train["fedsafe-flagged"] == 0


def test_garbage_costs_only_its_senders(run):
    garbage = {
        10: Node(lambda arrays: [x * np.nan for x in arrays]),
        11: Node(lambda arrays: [x[:2] for x in arrays]),
        12: Node(lambda arrays: arrays[:1]),
        13: Node(lambda arrays: [b"not an array", arrays[1]]),
        14: Node(count=-5),
    }
    assert same(run([], nodes(9) | garbage), run())


def test_monitor_mode_changes_nothing(run):
    attacked = nodes(9, n1=Node(lambda arrays: [x - 50 for x in arrays], count=10**6))
    watched = run({"defenses": [Weigh(weights={"1": 0}), "median"], "mode": "monitor"}, attacked)
    assert same(watched, run(None, attacked), atol=0)
    assert watched.train["fedsafe-flagged"] == 1


def test_monitor_mode_blames_nobody_for_flowers_float_buffers(api):
    start = [*START, np.array(0)]
    strategy = defend(api.strategy("FedMedian", start), {"defenses": [], "mode": "monitor"})
    result = api.run(strategy, nodes(), start)
    assert result.arrays[2].dtype == np.float64
    assert result.train["fedsafe-flagged"] == 0


def test_a_run_that_is_never_applied_is_an_error(api):
    strategy = defend(api.strategy(), [Weigh(weights={"1": 0, "2": 0})])
    with pytest.raises(FedSafeError, match=r"All 3 rounds were skipped.*every client was flagged"):
        api.run(strategy, nodes(2))


@pytest.mark.parametrize("case", [case for case in CASES if case[1] == "Bulyan"], ids="-".join)
def test_too_few_left_for_bulyan_is_an_error_only_at_the_end(case):
    watch = Watch()
    with pytest.raises(FedSafeError, match=r"Bulyan .* returned no model in any round"):
        Case(*case)([Weigh(weights={"1": 0}), watch], nodes(7))
    assert len(watch.outcomes) == 3


def test_fault_tolerance_still_counts_single_results():
    api = APIS["older"]
    clients = nodes(n1=Node(crashes=True), n2=Node(crashes=True))
    plain = api.run(api.strategy("FaultTolerantFedAvg"), clients)
    assert same(plain, api.run(defend(api.strategy("FaultTolerantFedAvg"), []), clients))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("median", 4),
        ([{"name": "krum", "malicious": 1}], 2),
        ([{"name": "multi-krum", "malicious": 1}], 3.5),
        ([{"name": "trimmed-mean", "trim": 0.2}], 13 / 3),
    ],
)
def test_rules_give_the_values_worked_by_hand(api, config, expected):
    start = [np.zeros(1, np.float32)]
    clients = {
        i: Node(lambda _, x=x: [np.float32([x])], count=10)
        for i, x in enumerate([1, 2, 4, 7, 100], 1)
    }
    result = api.run(defend(api.strategy(start=start), config), clients, start, rounds=1)
    assert result.arrays[0] == pytest.approx([expected])
