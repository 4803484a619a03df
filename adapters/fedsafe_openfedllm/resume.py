"""Saving the script's server state, and passing idly through the rounds that a run has done."""

import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from fedsafe_openfedllm.server import Server, shared_variate
from fedsafe_plugins import Guard, report_guarded_round

# What decides which client has which data, and what the server's own state means.
FIXED = ("fed_alg", "num_clients", "split_strategy", "dataset_name", "dataset_sample", "seed")


class Resumption:
    """The script always counts from 0, so in a done round it is given no clients."""

    def __init__(self, guard: Guard, server: Server) -> None:
        self._guard = guard
        self._server = server
        self.done = 0
        self._save_every = 0
        self._pending: Callable[[], None] | None = None

    def open(self, fed_args: Any, script_args: Any) -> None:
        """Look for a saved run, before the model loads."""
        settings = {**vars(script_args), **vars(fed_args)}
        if checkpoint := self._guard.resume_point({key: settings.get(key) for key in FIXED}):
            self.done, self._save_every = checkpoint.rounds, fed_args.save_model_freq

    def is_done(self, fed_args: Any, round_idx: int) -> bool:
        """Call it as a round begins."""
        self.flush()
        if self.done:
            # A done round has its checkpoint already, and no trainer to write one.
            fed_args.save_model_freq = sys.maxsize if round_idx < self.done else self._save_every
        return round_idx < self.done

    def restore(self, call: SimpleNamespace) -> Any:
        """Stand in for `global_aggregate` in a done round."""
        checkpoint, shared = self._guard.resume_point(), shared_variate(call)
        if checkpoint and not call.round_idx:
            saved = checkpoint.server
            call.global_dict.update(self._guard.initial_state(call.global_dict))
            for own, values in zip(self._held(call, shared), saved["tensors"], strict=True):
                own.update({key: tensor.to(own[key]) for key, tensor in values.items()})
            self._server.skipped = saved["skipped"]
            report_guarded_round()
        return call.global_dict, shared

    def note_step(self, call: SimpleNamespace, result: Any) -> None:
        """The round is saved only once the script has written its own checkpoint of it."""
        values = {"tensors": self._held(call, result[1]), "skipped": self._server.skipped}
        self._pending = partial(self._guard.commit, result[0], values)

    def flush(self) -> None:
        """Save the last round."""
        pending, self._pending = self._pending, None
        if pending:
            pending()

    def _held(self, call: SimpleNamespace, shared: Any) -> list[Any]:
        held = [call.proxy_dict, call.opt_proxy_dict, shared, *self._server.variates.local]
        return [tensors for tensors in held if tensors]
