"""Differential privacy keeps its guarantee, and secure aggregation is refused."""

import numpy as np
import pytest
from flwr.client.mod import secaggplus_mod
from flwr.common import FitRes, ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow, SecAggWorkflow

from fedsafe_flower import defend
from fedsafe_plugins import ConfigError
from flower_apis import APIS, OK, START, Node, nodes, same
from flower_local import context_of

FIXED = {"noise_multiplier": 0.1, "clipping_norm": 0.3, "num_sampled_clients": 8}
ADAPTIVE = {"noise_multiplier": 0.1, "num_sampled_clients": 8}
WRAPPERS = {
    "DifferentialPrivacyServerSideFixedClipping": FIXED,
    "DifferentialPrivacyClientSideFixedClipping": FIXED,
    "DifferentialPrivacyServerSideAdaptiveClipping": ADAPTIVE,
    "DifferentialPrivacyClientSideAdaptiveClipping": ADAPTIVE,
    "DPFedAvgFixed": {"num_sampled_clients": 8, "clip_norm": 0.3, "noise_multiplier": 0},
    "DPFedAvgAdaptive": {"num_sampled_clients": 8, "noise_multiplier": 0},
}
CASES = [(api, kind) for api in APIS for kind in WRAPPERS if hasattr(APIS[api].module, kind)]
older = APIS["older"]


class Private:
    def __init__(self, api, kind):
        self.api, self.kind = APIS[api], kind

    def wrap(self, strategy=None):
        wrapper = getattr(self.api.module, self.kind)
        return wrapper(strategy or self.api.strategy(), **WRAPPERS[self.kind])

    def node(self, tamper=list, clipped=True):
        bit = int(clipped) if self.api.name == "message" else clipped
        return Node(tamper, count=10, metrics={"norm_bit": bit, "dpfedavg_norm_bit": bit})

    def run(self, strategy, first=None, rounds=2, start=START):
        np.random.seed(0)
        clients = dict.fromkeys(range(1, 9), self.node()) | ({1: first} if first else {})
        return self.api.run(strategy, clients, start, rounds)


@pytest.fixture(params=CASES, ids="-".join)
def private(request):
    return Private(*request.param)


def test_screening_alone_equals_the_unwrapped_run(private):
    assert same(private.run(defend(private.wrap(), [])), private.run(private.wrap()))


@pytest.mark.parametrize("sent", [[x * np.nan for x in START], START], ids=["nan", "unchanged"])
def test_a_rejected_reply_counts_as_a_zero_update(private, sent):
    # Exactly zero would crash the unwrapped strategy.
    still = private.node(lambda _: [x + np.float32(1e-6) for x in START], clipped=False)
    plain, defended = private.wrap(), defend(private.wrap(), [])
    odd = private.node(lambda _: sent, clipped=sent is not START)
    assert same(private.run(defended, odd, rounds=1), private.run(plain, still, rounds=1))
    for norm in ("clipping_norm", "clip_norm"):
        assert getattr(defended, norm, 0) == pytest.approx(getattr(plain, norm, 0))


def test_integer_buffers_are_rounded_from_the_noised_result(private):
    start = [*START, np.zeros(2, np.int64)]
    strategy = defend(private.wrap(private.api.strategy(start=start)), [])
    result = private.run(strategy, start=start)
    assert result.arrays[2].dtype == np.int64
    assert result.train["fedsafe-flagged"] == 0
    if "ServerSide" in private.kind:  # Clipped with the rest, where the median would be 8.
        assert not result.arrays[2].any()


@pytest.mark.parametrize("defense", ["multi-krum", "median", "norm-clip"])
def test_a_defense_that_would_weaken_it_is_refused(private, defense):
    with pytest.raises(ConfigError, match=f"{defense} would weaken differential privacy"):
        defend(private.wrap(), defense)


def test_a_guard_beneath_the_wrapper_is_refused_before_round_1(private):
    strategy = private.wrap(defend(private.api.strategy(), []))
    with pytest.raises(ConfigError, match=r"Call defend\(\) on the wrapper"):
        private.run(strategy, first=lambda *_: pytest.fail("a client was asked to train"))


def test_monitor_mode_works_in_either_order(private):
    config = {"defenses": "multi-krum", "mode": "monitor"}
    plain = private.run(private.wrap())
    assert same(plain, private.run(defend(private.wrap(), config)))
    assert same(plain, private.run(private.wrap(defend(private.api.strategy(), config))))


@pytest.mark.parametrize("workflow", [SecAggWorkflow(3), SecAggPlusWorkflow(3, 2)])
def test_secure_aggregation_is_refused_before_round_1(workflow):
    grid = older.grid({id_: older.client(Node(), [secaggplus_mod]) for id_ in nodes(4)})
    context = LegacyContext(context_of(0), ServerConfig(1), defend(older.strategy(), "median"))
    with pytest.raises(ConfigError, match="single updates are hidden"):
        DefaultWorkflow(workflow)(grid, context)
    assert not grid.sent


def test_results_that_share_one_sum_are_refused():
    total = ndarrays_to_parameters(START)
    results = [(None, FitRes(OK, total, 10, {})) for _ in range(3)]
    with pytest.raises(ConfigError, match="single updates are hidden"):
        defend(older.strategy(), "median").aggregate_fit(1, results, [])
