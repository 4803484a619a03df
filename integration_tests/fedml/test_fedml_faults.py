"""Plain FedML, with no guard: the faults that the adapter works round."""

from collections import OrderedDict

import pytest
import torch
from fedml.cross_silo.server.fedml_aggregator import FedMLAggregator

from fedml_runs import Job
from fedml_tasks import Aggregator, Digits, Largest, OneValue


def one_reply_server(state):
    args = Job("silo", OneValue()).arguments()
    holder = Aggregator(torch.nn.BatchNorm1d(1), args)
    server = FedMLAggregator(None, None, 0, {}, {}, {}, 1, "cpu", args, holder)
    server.add_local_trained_result(0, state(holder.get_model_params()), 10)
    return server


@pytest.mark.parametrize("optimizer", ["FedAvg", "FedProx", "FedOpt"])
def test_a_client_with_no_weight_leaks_in_through_aliasing(run, optimizer):
    settings = {"federated_optimizer": optimizer}
    clean, poisoned = (run("sp", Digits((0, 100), bad), settings=settings) for bad in ((), (0,)))
    assert not torch.allclose(clean["0.weight"], poisoned["0.weight"])


@pytest.mark.parametrize("kind", ["sp", "mpi"])
def test_simulations_ignore_a_custom_aggregator(run, kind):
    assert run(kind, OneValue(), aggregator=Largest)["weight"].item() == pytest.approx(22.8)


def test_one_value_that_is_no_tensor_crashes_the_server():
    with pytest.raises(AttributeError, match="'to'"):
        one_reply_server(lambda state: OrderedDict(state, weight=None))


def test_one_plain_dict_crashes_the_server():
    with pytest.raises(KeyError):
        one_reply_server(dict).aggregate()


def test_the_mean_turns_integer_buffers_into_floats():
    mean, _, _ = one_reply_server(OrderedDict).aggregate()
    assert mean["num_batches_tracked"].is_floating_point()
