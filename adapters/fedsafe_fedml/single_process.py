"""The single-process simulation, where one model plays the server and every client in turn."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch

from fedsafe_fedml.client import Recorder
from fedsafe_fedml.rounds import Rounds
from fedsafe_fedml.setups import build_guard, check_setup, consents, describe_host
from fedsafe_plugins import (
    ClientUpdate,
    ConfigSource,
    Evidence,
    Guard,
    Installation,
    State,
    Training,
    Values,
    answer_question,
)


def build_simulator(
    installation: Installation,
    config: ConfigSource | Guard,
    stock: Callable[..., None],
    simulator: Any,
    args: Any,
    device: Any,
    dataset: Any,
    model: Any,
    client_trainer: Any = None,
    server_aggregator: Any = None,
) -> None:
    """Stands in for `SimulatorSingleProcess.__init__`."""
    check_setup(args)
    guard = build_guard(args, config)
    stock(simulator, args, device, dataset, model, client_trainer, server_aggregator)
    if client_trainer is not None:
        logging.getLogger("fedsafe").warning(
            "fedsafe: in a single process FedML ignores %s and uses its own trainer. "
            "The MPI backend uses yours.",
            type(client_trainer).__name__,
        )
    _Simulation(installation, guard, simulator.fl_trainer, server_aggregator)


class _Simulation:
    """Wraps the steps of `api`, FedML's loop for FedAvg, FedProx or FedOpt."""

    def __init__(self, installation: Installation, guard: Guard, api: Any, aggregator: Any) -> None:
        self._api = api
        self._trainer = api.model_trainer
        self._guard = guard
        host = describe_host(api.args, aggregator, model=self._trainer.model, ask_clients=self._ask)
        self._rounds = Rounds(installation, guard, host, self._trainer, api)
        self._recorder = Recorder(installation, api.args, self._trainer)
        self._trained: list[tuple[str, Evidence, State | None]] = []
        self._skipped = False
        # FedML always counts from 0. A resumed run passes through its done rounds idly.
        self._idle = False
        self._has_server_step = api.args.federated_optimizer == "FedOpt"
        installation.wrap(api, "train", self._run)
        installation.wrap(api, "_client_sampling", self._sample)
        installation.wrap(api, "_aggregate", self._aggregate)
        installation.wrap(api, "_local_test_on_all_clients", self._test)
        for client in api.client_list:
            installation.wrap(client, "train", self._train)
        if self._has_server_step:
            installation.wrap(api, "_set_model_global_grads", self._set_gradients)

    def _run(self, stock: Callable[[], None]) -> None:
        stock()
        if not self._idle:
            self._rounds.commit(self._trainer.get_model_params())
        self._guard.finish()

    def _sample(self, stock: Callable[..., Any], round_idx: int, *sizes: int) -> Any:
        self._idle = round_idx < self._rounds.resumed_after
        if round_idx > self._rounds.resumed_after:
            self._rounds.commit(state := self._trainer.get_model_params())
            self._rounds.begin(state)
        self._trained = []
        return stock(round_idx, *sizes)

    def _test(self, stock: Callable[[int], None], round_idx: int) -> None:
        if round_idx + 1 >= self._rounds.resumed_after:
            stock(round_idx)

    def _train(self, stock: Any, start: State) -> Any:
        if self._idle:
            return {}
        # FedML's "global" state can be the live model, which the last client has just trained.
        # An excluded client would then reach the result through those who came after it.
        sent, stray_start = self._rounds.sent, None
        if self._guard.enforcing:
            start = sent
        elif not all(torch.equal(start[key], sent[key]) for key in sent):
            stray_start = self._rounds.conform(start, copy=True)
        self._recorder.instructions = self._rounds.instructions
        state = stock(start)
        self._trained.append((str(stock.__self__.client_idx), self._recorder.evidence, stray_start))
        return state

    def _aggregate(self, stock: Callable[..., State], pairs: list[tuple[float, State]]) -> State:
        self._skipped = self._idle
        if self._idle:
            return self._rounds.conform(self._rounds.sent, copy=True)
        outcome = self._rounds.judge(
            ClientUpdate(client_id, self._own_step(state, stray_start), count, evidence)
            for (client_id, evidence, stray_start), (count, state) in zip(
                self._trained, pairs, strict=True
            )
        )
        if not self._guard.enforcing:
            return stock(pairs)
        self._skipped = outcome.skipped
        if self._has_server_step:
            self._trainer.set_model_params(self._rounds.sent)
        return outcome.state

    def _set_gradients(self, stock: Callable[[State], None], mean: State) -> None:
        # Momentum would move the model on a zero gradient; with no gradient it stays.
        if not self._skipped:
            stock(mean)

    def _own_step(self, state: State, stray_start: State | None) -> State:
        """In monitor mode FedML keeps its aliasing: blame nobody for their forerunners' steps."""
        if stray_start is None:
            return state
        return {
            key: new - stray_start[key] + self._rounds.sent[key] if new.is_floating_point() else new
            for key, new in state.items()
        }

    def _ask(self, questions: Mapping[str, Values]) -> dict[str, Evidence]:
        live = self._rounds.conform(self._trainer.get_model_params(), copy=True)
        self._trainer.set_model_params(self._rounds.sent)
        model, data = self._trainer.model, self._api.train_data_local_dict
        answers: dict[str, Evidence] = {
            client_id: answer_question(
                question,
                Training(model, data[int(client_id)]),
                despite_local_dp=consents(self._api.args),
            )
            for client_id, question in questions.items()
        }
        self._trainer.set_model_params(live)
        return answers
