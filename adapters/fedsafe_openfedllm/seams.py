"""Where the guard attaches: seven functions of OpenFedLLM's `federated_learning` package."""

import os
import re
import sys
from collections.abc import Callable
from copy import copy
from types import SimpleNamespace
from typing import Any

from torch.nn import Module

from fedsafe_openfedllm.clients import Clients, prompt_template
from fedsafe_openfedllm.server import ALGORITHMS, Server
from fedsafe_plugins import (
    ConfigError,
    ConfigSource,
    Guard,
    Host,
    Installation,
    Session,
    Values,
    check_version,
)

TOOLKIT = "OpenFedLLM"
TESTED = ("trl", "0.8.6", "0.8.6")  # OpenFedLLM has no releases, but depends on trl.
# What decides which client has which data, and what the server's own state means.
FIXED = ("fed_alg", "num_clients", "split_strategy", "dataset_name", "dataset_sample", "seed")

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
    check_version(*TESTED)
    run = _Run(guard)
    for name, handler in {
        "split_dataset": run.split_dataset,
        "get_clients_this_round": run.sample_clients,
        "get_dataset_this_round": run.draw_examples,
        "get_auxiliary_dict": run.make_control_variates,
        "get_fed_local_sft_trainer": run.make_trainer,
        "get_fed_local_dpo_trainer": run.make_trainer,
        "global_aggregate": run.aggregate,
    }.items():
        run.installation.wrap_function(federated_learning, name, handler)
    return run.installation


class _Run:
    """One script's calls, handed on to its server and client sides."""

    def __init__(self, guard: Guard) -> None:
        self._server, self._clients = Server(guard), Clients()
        self._setup: dict[str, Any] = {}
        # Under `accelerate launch` every rank runs the whole script, and holds the same model.
        is_main = os.environ.get("RANK", "0") == "0"
        # It commits: a round is saved only once the script has written its own checkpoint of it.
        # Its model is seen only with the first trainer, and until then an empty one stands for it.
        host = Host(
            TOOLKIT, commits=True, repeatable_step=True, model=Module(), is_main_process=is_main
        )
        self._session = Session(guard, host, self._server.toolkit, self._setup)
        self.installation = Installation(TOOLKIT)
        self._instructions: Values | None = None
        self._started = False
        self._save_every = 0

    def split_dataset(self, original: Callable[..., Any], call: Call) -> Any:
        # The earliest seam: a wrong algorithm or output_dir is refused before the model loads.
        settings = {**vars(call.script_args), **vars(call.fed_args)}
        self._setup.update({key: settings.get(key) for key in FIXED})
        self._describe(call.fed_args)
        self._session.start(None)
        self._save_every = call.fed_args.save_model_freq
        self._clients.shards = original(**vars(call))
        return self._clients.shards

    def sample_clients(self, original: Callable[..., Any], call: Call) -> Any:
        self._session.commit()
        # The script always counts from 0. A done round gets no clients, and has its checkpoint.
        done = self._session.is_done(call.round + 1)
        if self._session.resumed_after:
            call.fed_args.save_model_freq = sys.maxsize if done else self._save_every
        return [] if done else original(**vars(call))

    def draw_examples(self, original: Callable[..., Any], call: Call) -> Any:
        self._clients.note_shard(call.dataset)
        return original(**vars(call))

    def make_control_variates(self, original: Callable[..., Any], call: Call) -> Any:
        shared, local, deltas = original(**vars(call))
        self._server.variates.hold(local)
        return shared, local, deltas

    def make_trainer(self, original: Callable[..., Any], call: Call) -> Any:
        if self._instructions is None:
            # An unquantised model is still on the CPU. A fork's factory may lack these arguments.
            device = getattr(getattr(call, "training_args", None), "device", None)
            self._describe(
                call.fed_args,
                model=call.model,
                prompt_template=prompt_template(call),
                device=device,
            )
            if self._start(call.global_dict):
                from peft import set_peft_model_state_dict

                set_peft_model_state_dict(call.model, call.global_dict)
            # Before the trainer, which reseeds torch: what a defense draws can't reach training.
            self._instructions = self._session.broadcast(call.global_dict)
        if call.fed_args.fed_alg == "fedadagrad":
            # The factories misspell it and raise. Its local training is FedAvg's.
            call.fed_args = copy(call.fed_args)
            call.fed_args.fed_alg = "fedavg"
        trainer = original(**vars(call))
        # The trainer would save this client's unjudged adapter among the global checkpoints.
        never = type(trainer.args.save_strategy)("no")
        self._session.work_around(lambda: setattr(trainer.args, "save_strategy", never))
        self._clients.record(trainer, call.model, self._instructions)
        self._server.variates.span = trainer.args.max_steps * trainer.args.learning_rate
        return trainer

    def aggregate(self, original: Callable[..., Any], call: Call) -> Any:
        if self._session.is_done(call.round_idx + 1):
            shared = self._server.hold(call)
            self._start(call.global_dict)
            self._server.variates.end_round(applied=True)
            return call.global_dict, shared
        if self._instructions is None:  # The script builds trainers of its own.
            self._describe(call.fed_args, model=None, carries_evidence=False)
            self._session.broadcast(call.global_dict)
        self._instructions = None
        evidence = self._clients.collect_evidence(call.clients_this_round)
        return self._server.aggregate(self._session, original, call, evidence)

    def _describe(self, fed_args: Any, **facts: Any) -> None:
        name, problems = fed_args.fed_alg, []
        # OpenFedLLM would misread any other name, or its rule may be more than a mean.
        if not (name in ALGORITHMS or re.fullmatch(r"local\d", name)):
            known = f"{', '.join(ALGORITHMS)}, or local0 to local9"
            problems.append(f"--fed_alg {name} can't be guarded. Use {known}.")
        sampled = min(
            1 if name.startswith("local") else fed_args.sample_clients, fed_args.num_clients
        )
        self._session.describe(clients_per_round=sampled, problems=tuple(problems), **facts)
        self.installation.act_as_server(self._session)

    def _start(self, global_dict: dict[str, Any]) -> bool:
        """Once, give the script the model to start from. True if that differs from its own."""
        start, self._started = (
            global_dict if self._started else self._session.start(global_dict),
            True,
        )
        global_dict.update(start or {})
        return start is not global_dict
