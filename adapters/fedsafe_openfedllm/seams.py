"""Where the guard attaches: seven functions of OpenFedLLM's `federated_learning` package."""

import inspect
import sys
from collections.abc import Callable
from copy import copy
from types import SimpleNamespace
from typing import Any

from fedsafe_openfedllm.clients import Clients, prompt_template
from fedsafe_openfedllm.resume import Resumption
from fedsafe_openfedllm.server import Server, check_algorithm
from fedsafe_plugins import (
    TESTED,
    ConfigError,
    ConfigSource,
    Guard,
    Host,
    Installation,
    check_version,
)

TOOLKIT = "OpenFedLLM"

Call = SimpleNamespace
"""A call's arguments by name, whether the script passed them by position or by keyword."""


def install(config: ConfigSource | Guard = None) -> Installation:
    """Guard the rounds of the OpenFedLLM script in this process. Call it before the data is split.

    `config` is whatever `Guard.from_config` takes.
    """
    guard = Guard.from_config(config)
    try:
        import federated_learning
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"Can't import {TOOLKIT}: {error}. Run from its checkout, in its environment."
        ) from error
    check_version("trl", *TESTED["trl"])
    installation = Installation(TOOLKIT)
    run = _Run(guard, installation)
    for name, handler in {
        "split_dataset": run.split_dataset,
        "get_clients_this_round": run.sample_clients,
        "get_dataset_this_round": run.draw_examples,
        "get_auxiliary_dict": run.make_control_variates,
        "get_fed_local_sft_trainer": run.make_trainer,
        "get_fed_local_dpo_trainer": run.make_trainer,
        "global_aggregate": run.aggregate,
    }.items():
        original = getattr(federated_learning, name, None)
        installation.wrap(federated_learning, name, _by_name(handler))
        # The script may have imported the name already, or may take it from its submodule.
        for module in list(sys.modules.values()):
            if getattr(module, "__dict__", {}).get(name) is original:
                installation.replace(module, name, getattr(federated_learning, name))
    return installation


def _by_name(handler: Callable[[Callable[..., Any], Call], Any]) -> Callable[..., Any]:
    def wrapper(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(original).bind(*args, **kwargs)
        bound.apply_defaults()
        return handler(original, Call(**bound.arguments))

    return wrapper


class _Run:
    """One script's calls, handed on to its server and client sides."""

    def __init__(self, guard: Guard, installation: Installation) -> None:
        self._guard = guard
        self._installation = installation
        self._server = Server(guard)
        self._clients = Clients(guard)
        self._resumption = Resumption(guard, self._server)
        self._attached = False
        installation.before_finish = self._resumption.flush

    def split_dataset(self, original: Callable[..., Any], call: Call) -> Any:
        # The earliest seam: a wrong algorithm is refused before the model loads.
        check_algorithm(call.fed_args.fed_alg, self._guard)
        self._resumption.open(call.fed_args, call.script_args)
        if self._resumption.done:
            self._installation.act_as_server(self._guard)
        self._clients.shards = original(**vars(call))
        return self._clients.shards

    def sample_clients(self, original: Callable[..., Any], call: Call) -> Any:
        return [] if self._resumption.is_done(call.fed_args, call.round) else original(**vars(call))

    def draw_examples(self, original: Callable[..., Any], call: Call) -> Any:
        self._clients.note_shard(call.dataset)
        return original(**vars(call))

    def make_control_variates(self, original: Callable[..., Any], call: Call) -> Any:
        shared, local, deltas = original(**vars(call))
        self._server.variates.hold(local)
        return shared, local, deltas

    def make_trainer(self, original: Callable[..., Any], call: Call) -> Any:
        # The first call is the first sight of the model, and comes before any training.
        if not self._attached:
            self._attach(call.fed_args, model=call.model, prompt_template=prompt_template(call))
            self._install_start(call.model, call.global_dict)
        if call.fed_args.fed_alg == "fedadagrad":
            # The factories misspell it and raise. Its local training is FedAvg's.
            call.fed_args = copy(call.fed_args)
            call.fed_args.fed_alg = "fedavg"
        trainer = self._clients.make_trainer(original, call)
        self._server.variates.span = trainer.args.max_steps * trainer.args.learning_rate
        return trainer

    def aggregate(self, original: Callable[..., Any], call: Call) -> Any:
        if call.round_idx < self._resumption.done:
            return self._resumption.restore(call)
        if not self._attached:  # the script builds trainers of its own
            self._attach(call.fed_args, carries_evidence=False)
        evidence = self._clients.collect_evidence(call.clients_this_round)
        result = self._server.aggregate(original, call, evidence)
        self._resumption.note_step(call, result)
        return result

    def _attach(self, fed_args: Any, **offers: Any) -> None:
        check_algorithm(fed_args.fed_alg, self._guard)
        sampled = 1 if fed_args.fed_alg.startswith("local") else fed_args.sample_clients
        replies = min(sampled, fed_args.num_clients)
        self._guard.attach(Host(TOOLKIT, clients_per_round=replies, commits=True, **offers))
        self._attached = True
        self._installation.act_as_server(self._guard)

    def _install_start(self, model: Any, global_dict: dict[str, Any]) -> None:
        start = self._guard.initial_state(global_dict)
        if start is not global_dict:
            from peft import set_peft_model_state_dict

            global_dict.update(
                {key: start[key].to(old, copy=True) for key, old in global_dict.items()}
            )
            set_peft_model_state_dict(model, global_dict)
