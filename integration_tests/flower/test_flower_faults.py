"""Reproductions, with no guard, of the faults in Flower that the adapter works round.

When one of these fails under a newer Flower, its workaround can go.
"""

from importlib.metadata import version

import numpy as np
import pytest
from flwr.serverapp.exception import InconsistentMessageReplies

from flower_apis import APIS, START, Node, Run, nodes, same

pytestmark = pytest.mark.skipif(not version("flwr").startswith("1.47."), reason="as found in 1.47")
message_api, older = APIS["message"], APIS["older"]
WITH_COUNTER = [*START, np.array(0)]


def test_one_extra_metric_stops_the_run():
    with pytest.raises(InconsistentMessageReplies):
        message_api.run(message_api.strategy(), nodes(n1=Node(metrics={"extra": 1})))


def test_integers_come_back_as_floats():
    assert message_api.run(message_api.strategy(), nodes(), WITH_COUNTER).arrays[2].dtype == float


def test_the_older_fedavg_zeroes_integers():
    assert older.run(older.strategy(start=WITH_COUNTER), nodes()).arrays[2] == 0


def test_fedadam_widens_the_model():
    if int(np.__version__.split(".")[0]) < 2:
        pytest.skip("NumPy 1 doesn't promote by scalars")
    assert message_api.run(message_api.strategy("FedAdam"), nodes()).arrays[0].dtype == np.float64


def test_a_run_with_no_usable_round_succeeds_with_the_untrained_model():
    clients = dict.fromkeys((1, 2), Node(crashes=True))
    assert same(message_api.run(message_api.strategy(), clients), Run(START, {}, {}), atol=0)


def test_an_unchanged_model_no_longer_crashes_clipping(api):
    """Flower 1.42 and earlier divide by zero here, so the workaround stays."""
    strategy = api.module.DifferentialPrivacyServerSideFixedClipping(api.strategy(), 1, 1, 8)
    run = api.run(strategy, nodes(n1=Node(lambda _: START)))
    assert np.isfinite(run.arrays[0]).all()


def test_qfedavg_raises_on_integers():
    with pytest.raises(TypeError):
        message_api.run(message_api.module.QFedAvg(0.1), nodes(), WITH_COUNTER)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_negative_loss_makes_qfedavg_nan():
    clients = nodes(n1=Node(metrics={"train_loss": -1.0}))
    assert np.isnan(message_api.run(message_api.module.QFedAvg(0.1), clients).arrays[0]).all()


def test_the_older_fedavgm_cannot_miss_round_1():
    strategy = older.strategy("FedAvgM", server_momentum=0.9)
    sample = strategy.configure_fit
    strategy.configure_fit = lambda **call: sample(**call) if call["server_round"] > 1 else []
    with pytest.raises(AssertionError, match="Momentum should have been created"):
        older.run(strategy, nodes())


def test_the_older_bulyan_raises_when_a_client_is_lost():
    strategy = older.strategy("Bulyan", num_malicious_clients=1, to_keep=0)
    with pytest.raises(ValueError, match="number of clients"):
        older.run(strategy, nodes(7, n1=Node(crashes=True)))
