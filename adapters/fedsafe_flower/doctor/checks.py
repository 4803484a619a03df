"""Every way in which a Flower app's set-up can be half done."""

import re
from pathlib import Path

from fedsafe_flower._bundle import bundle_leaks
from fedsafe_flower.doctor.app import (
    BOTH,
    App,
    check_installed_paths,
    configs_in_code,
)
from fedsafe_flower.serverapp import APP_KEY
from fedsafe_plugins import CONFIG_KEY, Guard, Host, config_source, refuse_relative_paths
from fedsafe_plugins.doctor.findings import Findings
from fedsafe_plugins.doctor.guard_checks import ANY_HOST, Setup, build_guard
from fedsafe_plugins.doctor.source_code import Code

# The one kind of evidence that can be gathered only during training.
STEPS = "safe-fedllm.steps"
CLIENT_CALLS = ("reply_with_evidence", "recording", "attach_evidence", "answer")


def check_app(findings: Findings, folder: Path) -> list[Setup]:
    """Check the app, and return each guard that it would run with."""
    app = App(folder)
    server = client = None
    with findings.collecting():
        server = app.server()
    with findings.collecting():
        client = app.client()
    guards = _guards(findings, app, server)
    with findings.collecting(), app.bundle() as bundle:
        for guard in guards or (None,):
            config = guard.config if guard else None
            findings.problems += bundle_leaks(bundle, config)
        if app.wrapped:
            # A config that is wrong in itself has been reported, and would only fail again.
            (check_installed_paths if guards else config_source)(app.run_config, bundle)
    if client:
        _check_server_only(findings, app, client)
        for guard in guards:
            _check_client(findings, guard, client)
    if (
        server
        and server.uses("flwr.server.strategy")
        and not server.uses("flwr.serverapp.strategy")
    ):
        return [Setup(guard, Host("Flower's older API")) for guard in guards]
    return [Setup(guard, Host("Flower", ask_clients=ANY_HOST.ask_clients)) for guard in guards]


def _guards(findings: Findings, app: App, server: Code | None) -> list[Guard]:
    in_code = configs_in_code(server) if server else []
    sources = [app.locate(config) for config in in_code if config is not None]
    if app.wrapped:
        findings.facts.append("Turned on by: the wrapper in pyproject.toml")
        findings.problems += [BOTH] if in_code else []
        sources = [app.local_source()]
    elif in_code:
        findings.facts.append("Turned on by: defend() in the ServerApp's code")
        for config in in_code:
            with findings.collecting():
                refuse_relative_paths(config)
        if None in in_code:
            findings.warnings.append(
                "defend()'s config is computed, so it wasn't checked, nor were the files that it "
                "names looked for in the bundle. Run `fedsafe doctor CONFIG` too."
            )
        elif app.guard_keys:
            findings.problems.append(
                f"Nothing reads the run config's {CONFIG_KEY} key: defend() has a config of its "
                "own. Remove the key, or pass it to defend()."
            )
    elif server:
        half_done = app.guard_keys or APP_KEY in app.run_config
        findings.problems.append(
            "The app would run undefended: "
            + (f"nothing reads its {CONFIG_KEY} keys, as " if half_done else "")
            + "serverapp is not the wrapper, and its code never calls defend(). "
            "Run `fedsafe init APP`."
        )
        sources = [app.local_source()] if app.guard_keys else []
    return [guard for source in sources if (guard := build_guard(findings, source, app.folder))]


def _check_client(findings: Findings, guard: Guard, client: Code) -> None:
    calls = {name for name in CLIENT_CALLS if client.calls(f"fedsafe_flower.{name}")}
    records = {"recording", "attach_evidence"} <= calls
    sends = bool(calls & {"reply_with_evidence", "attach_evidence"})
    if "recording" in calls and not records:
        findings.problems.append(
            "The ClientApp records evidence and never sends it. "
            "Pass it to fedsafe_flower.attach_evidence."
        )
    for name, defense in guard.defenses.items():
        needs = defense.needs
        if STEPS in needs.evidence and not records:
            findings.problems.append(
                f"{name} needs a record of the clients' training steps. Wrap their training in "
                "fedsafe_flower.recording, and pass the result to attach_evidence."
            )
        elif needs.evidence and not sends:
            findings.problems.append(
                f"{name} needs evidence, which the ClientApp never sends. Build its reply with "
                "fedsafe_flower.reply_with_evidence, or list another defense."
            )
        elif name in guard.plugins_with("record_training") and not sends:
            findings.facts.append(f"{name} judges updates alone: the ClientApp sends no evidence")
        if needs.exchange and "answer" not in calls:
            findings.problems.append(
                f"{name} asks clients a question, which the ClientApp never answers. Under "
                '@app.query("fedsafe"), return fedsafe_flower.answer(msg, model, batches).'
            )


def _check_server_only(findings: Findings, app: App, client: Code) -> None:
    if any(client.calls(f"fedsafe_flower.{name}") for name in CLIENT_CALLS):
        findings.facts.append("Clients need fedsafe-plugins, for the evidence or answers they send")
    elif client.uses("fedsafe_flower") or client.uses("fedsafe_plugins"):
        findings.warnings.append(
            "The ClientApp imports fedsafe-plugins and sends it nothing, yet each client would "
            "need it and torch. Move the import to a module that only the server loads."
        )
    elif any(re.match(r"\s*fedsafe[-_.]plugins\b", each, re.I) for each in app.dependencies):
        findings.warnings.append(
            "fedsafe-plugins is among the app's dependencies, so clients may install it and torch, "
            "which they don't need. Remove it there, and install it on the server."
        )
    else:
        findings.facts.append("Clients need nothing new")
