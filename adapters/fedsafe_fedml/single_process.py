"""The single-process simulation, where one model plays the server and every client in turn."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from fedsafe_fedml.client import Recorder
from fedsafe_fedml.session import snapshot, start_session
from fedsafe_fedml.setups import build_guard, consents, describe_host
from fedsafe_plugins import (
    ConfigSource,
    Evidence,
    Guard,
    Handover,
    Installation,
    Mean,
    Reply,
    State,
    Training,
    Values,
    answer_question,
    holding,
    on_device,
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
        self._api, self._trainer = api, api.model_trainer
        host = describe_host(
            api.args,
            aggregator,
            model=self._trainer.model,
            ask_clients=self._ask,
            device=api.device,
        )
        self._session, self._state = start_session(installation, guard, host, self._trainer, api)
        self._recorder = Recorder(installation, api.args, self._trainer)
        self._instructions = self._session.broadcast(self._state)
        self._trained: list[tuple[str, Evidence, State]] = []
        self._number = 0
        installation.wrap(api, "train", self._run)
        installation.wrap(api, "_client_sampling", self._sample)
        installation.wrap(api, "_aggregate", self._aggregate)
        installation.wrap(api, "_local_test_on_all_clients", self._test)
        for client in api.client_list:
            installation.wrap(client, "train", self._train)
        # FedOpt's step is taken in `_aggregate`. With no gradients, the loop's own moves nothing.
        self._set_gradients = getattr(api, "_set_model_global_grads", None)
        if self._set_gradients:
            installation.replace(api, "_set_model_global_grads", lambda mean: None)

    def _run(self, stock: Callable[[], None]) -> None:
        stock()
        self._session.finish()

    def _sample(self, stock: Callable[..., Any], round_idx: int, *sizes: int) -> Any:
        # FedML always counts from 0. A resumed run passes through its done rounds idly.
        self._number, self._trained = round_idx + 1, []
        if round_idx > self._session.resumed_after:
            self._instructions = self._session.broadcast(self._state)
        return stock(round_idx, *sizes)

    def _test(self, stock: Callable[[int], None], round_idx: int) -> None:
        if not self._session.is_done(round_idx + 2):
            stock(round_idx)

    def _train(self, stock: Any, start: State) -> Any:
        if self._session.is_done(self._number):
            return {}
        # FedML's "global" state can be the live model, which the last client has just trained.
        # An excluded client would then reach the result through those who came after it.
        start = dict(start)
        self._session.work_around(lambda: start.update(self._state))
        offset = {
            key: sent - start[key]
            for key, sent in self._state.items()
            if start[key] is not sent and sent.is_floating_point() and not sent.equal(start[key])
        }
        self._recorder.instructions = self._instructions
        state = stock(start)
        self._trained.append((str(stock.__self__.client_idx), self._recorder.evidence, offset))
        return state

    def _aggregate(self, stock: Callable[..., State], pairs: list[tuple[float, State]]) -> State:
        def step(handover: Handover) -> State:
            if not isinstance(handover, Mean):
                return self._server_step(stock(pairs))
            if self._set_gradients:
                self._trainer.set_model_params(self._state)
            return self._server_step(handover.state)

        if not self._session.is_done(self._number):
            # Where FedML keeps its aliasing, nobody is blamed for a forerunner's step.
            replies = [
                Reply(id_, _shifted(state, offset) if offset else state, n, evidence)
                for (id_, evidence, offset), (n, state) in zip(self._trained, pairs, strict=True)
            ]
            self._state = self._session.aggregate(replies, step).state or self._state
        if self._set_gradients:
            self._trainer.set_model_params(self._state)
        return self._state

    def _server_step(self, mean: State) -> State:
        if not self._set_gradients:
            return mean
        self._api.opt.zero_grad()
        self._set_gradients(mean)
        self._api.opt.step()
        return snapshot(self._trainer.get_model_params())

    def _ask(self, questions: Mapping[str, Values]) -> dict[str, Evidence]:
        model, data = self._trainer.model, self._api.train_data_local_dict
        with on_device(model, self._api.device), holding(model, self._state):
            return {
                id_: answer_question(
                    question,
                    Training(model, data[int(id_)]),
                    despite_local_dp=consents(self._api.args),
                )
                for id_, question in questions.items()
            }


def _shifted(state: State, offset: State) -> State:
    return {key: x + offset[key] if key in offset else x for key, x in state.items()}
