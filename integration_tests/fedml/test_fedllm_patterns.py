"""What FedLLM does, in small: a stale `get_model_params()`, logged messages, helper processes."""

import pickle
from types import SimpleNamespace

import torch
from fedml.core.distributed.communication.message import Message
from fedml.cross_silo.client.fedml_client_slave_manager import ClientSlaveManager
from torch.testing import assert_close

import fedsafe_fedml
from fedml_tasks import Digits, Stale
from fedsafe_fedml import wire
from fedsafe_fedml.setups import setup_problems
from fedsafe_plugins import unpack_evidence
from fedsafe_plugins.storage.model_files import write_model


def test_clients_get_the_chosen_start_and_not_a_stale_checkpoint(run, tmp_path):
    task, start = Digits(rounds=1), tmp_path / "start.safetensors"
    write_model(start, {key: -tensor for key, tensor in task.model().state_dict().items()})
    config = {"defenses": [], "start_from": start}
    assert_close(run("silo", task, config, aggregator=Stale), run("silo", task, config))


def test_evidence_stays_out_of_fedmls_log_and_travels_as_plain_text():
    message = Message()
    message.add(wire.FIELD, wire.encode({"means": torch.ones(1000)}))
    assert len(str(message.get_params_wout_model())) < 200
    received = pickle.loads(pickle.dumps(message)).get(wire.FIELD)
    assert type(received) is str
    assert_close(unpack_evidence(wire.decode(received)), {"means": torch.ones(1000)})


def test_a_silos_further_processes_need_guard_no_round():
    with fedsafe_fedml.install("median"):
        helper = ClientSlaveManager(SimpleNamespace(comm_round=3), None)
    assert helper.num_rounds == 3


def test_its_default_backend_is_refused_by_name():
    [problem] = setup_problems(SimpleNamespace(training_type="cross_silo", backend="MQTT_S3"))
    assert "MQTT_S3 can't be guarded" in problem
    assert "cross_silo with GRPC" in problem
