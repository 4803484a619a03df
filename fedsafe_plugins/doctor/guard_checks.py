"""A guard's preconditions, whichever toolkit it is for."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fedsafe_plugins import ConfigSource, Guard, Host, State
from fedsafe_plugins.defenses.auto import LEAST_PEERS
from fedsafe_plugins.defenses.live_probe import LiveProbe
from fedsafe_plugins.doctor.findings import Findings, listening
from fedsafe_plugins.doctor.packages import check_extra, installed
from fedsafe_plugins.doctor.stub_imports import read_guard

ANY_HOST = Host("the run", ask_clients=lambda questions: {}, model=torch.nn.Module())
"""Offers all that a toolkit can."""
LOG_ROOM = 100_000_000


@dataclass(frozen=True)
class Setup:
    """A guard, and what is known of the toolkit around it."""

    guard: Guard
    host: Host


def build_guard(findings: Findings, source: ConfigSource, folder: Path) -> Guard | None:
    """Read a config with the files that it names. None if anything is wrong with them."""
    with findings.collecting():
        return read_guard(source, folder)
    return None


def check_run(findings: Findings, run: Setup, state: State | None) -> None:
    """Say what will run, and check all that needs no more of the model than its size."""
    guard = run.guard
    _describe(findings, guard)
    _check_replies(findings, run)
    with findings.collecting(), listening(findings):
        guard.attach(run.host)
    for name, defense in guard.defenses.items():
        if isinstance(defense, LiveProbe):
            _check_live_probe(findings, name, defense, guard.config.server or run.host)
    if output_dir := guard.config.output_dir:
        with findings.collecting():
            guard.check_output_dir()
        _check_space(findings, guard, output_dir, state)


def _describe(findings: Findings, guard: Guard) -> None:
    config = guard.config
    findings.facts.append(f"Defenses: {', '.join(config.defenses) or 'none'}; mode: {config.mode}")
    if config.output_dir:
        resumed = ", resumed" if config.resume else ""
        findings.facts.append(f"Log and state: {config.output_dir}{resumed}")
    else:
        findings.facts.append("Log and state: not kept; set output_dir for a report or a resume")
    if not guard.config.enforcing:
        findings.warnings.append(
            "mode: monitor judges and logs, and stops no attacker. Remove it to enforce."
        )
    if not config.defenses:
        findings.warnings.append(
            "No defense is listed: only malformed replies are dropped. List one, such as auto."
        )
    if config.drill:
        findings.warnings.append(
            "A drill is on: the run attacks itself, and a deployment is refused. "
            "Remove `drill` before training a model that you will use."
        )


def _check_replies(findings: Findings, run: Setup) -> None:
    defenses, replies = run.guard.defenses, run.host.clients_per_round
    needed = max((defense.needs.clients for defense in defenses.values()), default=1)
    if replies is None and needed > 1:
        findings.warnings.append(
            f"A round that samples fewer than {needed} clients is skipped. Check with --clients N."
        )
    elif replies and replies < needed and not run.guard.config.enforcing:
        findings.warnings.append(
            f"No round will be judged, as that takes {needed} replies. Sample more clients."
        )
    elif replies and replies < LEAST_PEERS and "auto" in defenses:
        findings.warnings.append(
            f"{replies} replies are too few for a majority, so auto may miss a client that is bad "
            f"from the start. Sample {LEAST_PEERS} or more, or add validation-gate."
        )


def _check_live_probe(findings: Findings, name: str, probe: LiveProbe, lender: Any) -> None:
    check_extra(findings, name, "llm", "transformers")
    if probe.quantize and not installed("bitsandbytes"):
        findings.problems.append(f"{name}'s quantize needs a package: pip install bitsandbytes")
    if lender.model is None and probe.model is not None and probe.lora_alpha is None:
        findings.problems.append(f"Set {name}'s lora_alpha to that of the clients' LoraConfig.")


def _check_space(findings: Findings, guard: Guard, folder: Path, state: State | None) -> None:
    # The state holds the model and up to two moments of it, and is there twice while it is
    # replaced. Only a gate keeps more models.
    gate = guard.defenses.get("validation-gate")
    models = 6 + getattr(gate, "keep", 0)
    needed = LOG_ROOM + models * sum(tensor.nbytes for tensor in (state or {}).values())
    for place in (folder, *folder.parents):
        try:
            free = shutil.disk_usage(place).free
        except OSError:  # It is yet to be made.
            continue
        if free < needed:
            findings.problems.append(
                f"{folder} has {free // 10**6:,} MB free, and the log and state may take "
                f"{needed // 10**6:,} MB. Free some space, or change output_dir."
            )
        return
