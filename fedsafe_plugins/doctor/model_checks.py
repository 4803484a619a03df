"""Whether each defense finds what it inspects in a saved model."""

import re
from pathlib import Path

from fedsafe_plugins import Guard, Host, Plugin, State
from fedsafe_plugins.audit.log import BLIND_SPOTS
from fedsafe_plugins.defenses.live_probe import LiveProbe
from fedsafe_plugins.defenses.live_probe.gradients import inspected_modules
from fedsafe_plugins.doctor.findings import Findings, listening
from fedsafe_plugins.doctor.guard_checks import ANY_HOST
from fedsafe_plugins.loading.hooks import errors_named_after
from fedsafe_plugins.storage.model_files import read_model


def read_state(path: Path) -> State:
    """A saved model in the order of its names, since safetensors keeps no other."""
    state = read_model(path)
    in_order = sorted(state, key=lambda key: re.sub(r"\d+", lambda n: n[0].zfill(9), key))
    return {key: state[key] for key in in_order}


def check_model(findings: Findings, guard: Guard, state: State) -> None:
    """Start each defense by itself on the state, as a run would, with nothing written."""
    with listening(findings), findings.collecting():
        _start(guard, {}, state)  # for include, exclude and start_from, which every defense needs
        for name, defense in guard.defenses.items():
            with findings.collecting():
                if isinstance(defense, LiveProbe):  # Its start loads the language model.
                    with errors_named_after(name, "start_run"):
                        inspected_modules(state)
                elif not (defense.needs.server_model or defense.needs.server_data):
                    _start(guard, {name: defense}, state)
    if guard.config.server:  # The trials go without it, so their blind spots aren't the run's.
        findings.facts[:] = [x for x in findings.facts if not x.startswith(BLIND_SPOTS)]


def _start(guard: Guard, defenses: dict[str, Plugin], state: State) -> None:
    bare: dict[str, object] = {"observers": {}, "resume": False}
    bare |= dict.fromkeys(("drill", "output_dir", "server"))
    trial = Guard(guard.config.model_copy(update={"defenses": defenses, **bare}))
    trial.attach(Host(ask_clients=ANY_HOST.ask_clients))
    trial.instructions(trial.initial_state(state))
