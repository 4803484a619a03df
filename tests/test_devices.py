"""Every defense gives the CPU's verdicts and model on an accelerator, and leaves the model there.

The tests run on a stand-in, and also on CUDA where there is a GPU.
"""

from collections import OrderedDict
from contextlib import contextmanager
from functools import cache
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from torch import nn

from fedsafe_plugins import (
    ClientUpdate,
    Guard,
    Host,
    Layout,
    Needs,
    Plugin,
    Training,
    answer_question,
    hookimpl,
    record_evidence,
)
from fedsafe_plugins.loading.entry_points import installed_names
from fedsafe_plugins.models.llm.model import load_model
from fedsafe_plugins.models.llm.training import add_lora
from recorded_rounds import CASES, Classifier, Lora, copy_state
from stand_in_device import DeviceError, stand_in

ROUNDS = 3
PROBE_EXAMPLES = 24
NAMES = ["screening", "fedrace-paper", *installed_names()]
GPUS = ["cuda"] if torch.cuda.is_available() else []


class Normalised(Classifier):
    """A classifier with BatchNorm's buffers, one of which is excluded. One reply holds NaN."""

    faults = ({}, {2: "nan"}, {})
    excluded = ("1.running_var",)

    def model(self):
        first, *others = super().model()
        return nn.Sequential(first, nn.BatchNorm1d(12), *others)

    def change(self, state, round, slot):
        change = super().change(state, round, slot)
        change["1.running_var"].abs_()
        return change | {"1.num_batches_tracked": torch.tensor(1 + slot)}


def clean_training(state):
    """FLTrust's clean training: one more honest client's, on the state's own device."""
    change = Normalised().change(state, 0, len(Normalised.counts))
    return {key: tensor + change[key].to(tensor) for key, tensor in state.items()}


@contextmanager
def using(kind):
    if kind == "cuda":
        yield torch.device("cuda", 0)
    else:
        with stand_in(float64=kind == "stand-in") as accelerator:
            yield accelerator.device


def config_of(name, device, folder):
    case = CASES[name]
    config = case.config(folder)
    del config["output_dir"]
    if not isinstance(case.script, Lora):
        config["exclude"] = list(Normalised.excluded)
    if name == "fltrust":
        config["defenses"][0]["train"] = clean_training
    if name == "backdoor-indicator":
        config["server"]["model"] = Normalised().model().to(device)
    if name == "flame":  # each kind of device draws other noise from the same seed
        config["defenses"][0]["noise"] = 1e-7
    if name == "live-probe":
        loaded = load_model(config["defenses"][0]["model"], device="cpu")
        config["defenses"][0] |= {
            "model": loaded.network.to(device),
            "tokenizer": loaded.tokenizer,
            "max_examples": PROBE_EXAMPLES,
            "batch_size": PROBE_EXAMPLES,
        }
    return config


def script_of(name):
    if not isinstance(script := CASES[name].script, Lora):
        return Normalised()
    # The models are trained here, and not under the stand-in, which would only slow that down.
    assert script.recording
    return script


def play(name, device, dtype, resumed):
    """The outcomes of some rounds, with the server's and the clients' tensors on `device`."""
    script = script_of(name)
    model = script.model().to(device, dtype)
    state, outcomes = copy_state(model), []

    def training(id_):
        model.load_state_dict(state)
        return Training(model, [(x.to(dtype), y) for x, y in script.batches(int(id_))])

    def ask(questions):
        return {id_: answer_question(asked, training(id_)) for id_, asked in questions.items()}

    def train(slot, round, instructions):
        with record_evidence(instructions, training(slot)) as evidence:
            on_host = {key: tensor.cpu() for key, tensor in state.items()}
            reply = script.reply(on_host, round, slot)
            sent = OrderedDict((key, reply[key].to(old)) for key, old in state.items())
            model.load_state_dict(sent)
        return ClientUpdate(str(slot), sent, script.counts[slot], evidence)

    with TemporaryDirectory() as folder:
        config, saved = config_of(name, device, folder), Path(folder, "state")
        for round in range(ROUNDS):
            if round == 0 or (resumed and round == ROUNDS - 1):
                guard = Guard.from_config(config)
                guard.attach(Host(ask_clients=ask))
                if round:
                    guard.load(saved)
            instructions = guard.instructions(state)
            updates = [train(slot, round, instructions) for slot in range(len(script.counts))]
            outcomes.append(guard.run_round(state, updates))
            state = outcomes[-1].state
            if resumed and round == ROUNDS - 2:
                guard.save(saved)
    return outcomes


@cache
def on_the_cpu(name, dtype):
    return play(name, torch.device("cpu"), dtype, resumed=False)


def assert_same_as_on_the_cpu(name, kind, dtype):
    expected = on_the_cpu(name, dtype)
    assert not all(outcome.skip_reason for outcome in expected)
    tolerance = max(1e-4, 4 * torch.finfo(dtype).eps)
    with using(kind) as device:
        outcomes = play(name, device, dtype, resumed=True)
        assert {x.device for outcome in outcomes for x in outcome.state.values()} == {device}
        states = [{key: x.cpu() for key, x in outcome.state.items()} for outcome in outcomes]
    for outcome, state, wanted in zip(outcomes, states, expected, strict=True):
        assert outcome.flagged == wanted.flagged
        for id_, verdict in wanted.verdicts.items():
            assert outcome.verdicts[id_].status == verdict.status
            assert outcome.verdicts[id_].weight == pytest.approx(verdict.weight, abs=tolerance)
        assert list(state) == list(wanted.state)
        torch.testing.assert_close(state, dict(wanted.state), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("name", "kind", "dtype"),
    [
        *product(NAMES, ["stand-in"], [torch.bfloat16]),
        *product(NAMES, ["no-float64"], [torch.float32]),
        *product(["screening", "auto", "median", "flshield"], ["no-float64"], [torch.float16]),
        *product(NAMES, GPUS, [torch.float32, torch.bfloat16, torch.float16]),
    ],
    ids=str,
)
def test_a_resumed_run_on_a_device_equals_an_unbroken_one_on_the_cpu(name, kind, dtype):
    assert_same_as_on_the_cpu(name, kind, dtype)


@pytest.mark.parametrize("kind", ["no-float64", *GPUS])
@pytest.mark.parametrize("level", ["step", "shadow"])
def test_safe_fedllms_clients_record_the_same_steps_on_a_device(level, kind):
    recording = script_of("safe-fedllm").recording
    defense = {"name": "safe-fedllm", "level": level, "probe": recording.probe}
    instructions = Guard.from_config([defense]).instructions(recording.start)
    settings = pytest.importorskip("peft").LoraConfig(r=4, lora_alpha=8)
    first, second = (
        add_lora(load_model(recording.model, device="cpu"), settings, seed=0).network
        for _ in range(2)
    )

    def record(network, device):
        tokens = torch.arange(4, 22, device=device).view(2, 9)
        optimizer = torch.optim.SGD(network.to(device).parameters(), lr=0.1)
        with record_evidence(instructions, Training(network)) as evidence:
            for _ in range(2):
                network(input_ids=tokens, labels=tokens).loss.backward()
                optimizer.step()
        return evidence

    expected = record(first, "cpu")
    assert expected
    with using(kind) as device:
        torch.testing.assert_close(record(second, device), expected, rtol=1e-2, atol=1e-4)


def test_a_large_16_bit_tensor_is_not_cut_into_cache_sized_slices():
    old, change = torch.randn(2, 1 << 20, generator=torch.Generator().manual_seed(0))
    expected = Layout({"w": old.bfloat16()}).apply(change, {})["w"]
    with stand_in() as accelerator:
        layout = Layout({"w": old.to(accelerator.device, torch.bfloat16)})
        new = layout.apply(change.to(accelerator.device), {})["w"]
        assert accelerator.operations["add"] == 1
        assert torch.equal(new.cpu(), expected)


def test_live_probe_copies_only_the_chosen_columns_to_the_host(monkeypatch, tmp_path):
    columns = 400
    monkeypatch.setattr("fedsafe_plugins.defenses.live_probe.plugin.MAX_COLUMNS", columns)
    start = script_of("live-probe").recording.start
    with stand_in() as accelerator:
        config = config_of("live-probe", accelerator.device, tmp_path)
        state = {key: tensor.to(accelerator.device) for key, tensor in start.items()}
        guard = Guard.from_config(config)
        guard.instructions(state)
        # Two sets of examples, and the factors A and B.
        assert accelerator.copied_to_host == [PROBE_EXAMPLES * columns] * 4
        accelerator.copied_to_host.clear()
        guard.run_round(state, [ClientUpdate("a", {k: x + 0.01 for k, x in state.items()}, 1)])
        assert max(accelerator.copied_to_host) == columns


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.cat([x, torch.ones(2, 3)]),
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: torch.ones(3)[x[0] > 0],
        lambda x: x.T[1:].numpy(),
        lambda x: torch.normal(x, 1.0, generator=torch.Generator()),
        lambda x: torch.rand(2, generator=torch.Generator(x.device)),
        lambda x: x.median(dim=0),
        lambda x: torch.nanmedian(x, 1),
        lambda x: x[0].long().bincount(x[1]),
        lambda x: x.double(),
        lambda x: x.sum(dtype=torch.float64),
        lambda x: torch.ones(2, dtype=torch.float64).to(x.device),
    ],
)
def test_the_stand_in_refuses_what_a_device_would(operation):
    with stand_in(float64=False) as accelerator, pytest.raises(DeviceError):
        operation(torch.ones(2, 3, device=accelerator.device))


def test_the_stand_in_computes_and_leaves_nothing_behind():
    generator = torch.Generator
    with stand_in() as accelerator:
        values = torch.tensor([3.0, 1, 2]).to(accelerator.device)
        result = values.double()[torch.tensor([0, 2])] * torch.tensor(2) + values.median()
        assert (result.device, result.is_cpu) == (accelerator.device, False)
        assert result.cpu().numpy().tolist() == [8, 6]
    assert result.is_cpu
    assert torch.Generator is generator


def test_a_model_that_a_toolkit_parks_on_the_cpu_is_lent_on_its_device():
    moves = []

    class Parked(nn.Linear):
        def to(self, device):
            moves.append(str(device))
            return self

    class Looks(Plugin):
        @property
        def needs(self):
            return Needs(server_model=True)

        @hookimpl
        def score_clients(self):
            moves.append("judged")

    state, guard = copy_state(model := Parked(2, 2)), Guard.from_config([Looks()])
    guard.attach(Host(model=model, device="cuda:1"))
    guard.run_round(state, [ClientUpdate("a", state, 1)])
    assert moves[-3:] == ["cuda:1", "judged", "cpu"]
