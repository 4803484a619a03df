"""A plugin as the guard holds it: checked against the contract, and called under its name."""

import hashlib
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import pluggy

from fedsafe_hooks import (
    ConfigError,
    Evidence,
    FedSafeError,
    Host,
    Layout,
    Memory,
    Plugin,
    PluginError,
    Round,
    SkipRound,
    Values,
    specs,
)
from fedsafe_hooks.context import AskClients
from fedsafe_hooks.errors import unknown_name
from fedsafe_plugins.config.model import Config
from fedsafe_plugins.engine.screening import evidence_problem

HOOKS = [name for name, spec in vars(specs).items() if hasattr(spec, "fedsafe_spec")]
JUDGING_HOOKS = {"score_clients", "pre_aggregate", "aggregate"}
CLIENT_HOOKS = {"record_training", "answer_server"}


class BoundPlugin:
    """One listed plugin with its memory.

    pluggy validates the hooks, but the guard calls them: pluggy's own call runs the last plugin
    first, doesn't chain results, and doesn't say who returned or raised what.
    """

    def __init__(self, name: str, plugin: Plugin) -> None:
        self.name = name
        self.plugin = plugin
        self.needs = plugin.needs
        self.hooks = read_hooks(name, plugin)
        self.memory = Memory()

    def view(self, number: int, layout: Layout, config: Config, ask: AskClients | None) -> Round:
        """The round as this plugin sees it."""

        def ask_clients(questions: Mapping[str, Values]) -> dict[str, Evidence]:
            if not (self.needs.exchange and ask):
                raise ConfigError("to call ask_clients, declare Needs(exchange=True).")
            answers = ask({id_: {self.name: asked} for id_, asked in questions.items()})
            return {
                id_: answers[id_]
                for id_ in questions
                if id_ in answers and not evidence_problem(answers[id_])
            }

        digest = hashlib.sha256(f"{config.seed}/{number}/{self.name}".encode()).digest()
        seed = int.from_bytes(digest[:7], "big")
        return Round(number, layout, seed, ask_clients, config.output_dir)

    def unmet_needs(self, host: Host, enforcing: bool) -> Iterator[str]:
        """What keeps this plugin from working in a toolkit."""
        name, needs = self.name, self.needs
        if host.own_rule and enforcing and "aggregate" in self.hooks:
            yield (
                f"{name} is an aggregation rule, and {host.name} runs its own. "
                "Use a plain averaging algorithm, or list only defenses that score or clip."
            )
        if enforcing and (host.clients_per_round or needs.clients) < needs.clients:
            yield (
                f"{name} needs {needs.clients} replies a round, and {host.name} has "
                f"{host.clients_per_round}. Sample more clients, or list another defense."
            )
        if host.deployed and "tamper" in self.hooks:
            yield f"A drill is for simulations, and {host.name} may have real clients. Remove it."
        for needed, offered, what in (
            (needs.evidence, host.carries_evidence, "evidence from clients"),
            (needs.exchange, host.ask_clients, "a second exchange with clients"),
            (needs.server_model, host.model is not None, "a model on the server"),
        ):
            if needed and not offered:
                yield f"{name} needs {what}, which {host.name} lacks. List another defense."

    def call(self, hook: str, **arguments: object) -> Any:
        """Call a hook with the arguments that it names. None if the plugin doesn't have it."""
        if hook not in self.hooks:
            return None
        with errors_named_after(self.name, hook):
            return call_hook(self.hooks[hook], memory=self.memory, **arguments)


def bind(config: Config) -> list[BoundPlugin]:
    """A config's plugins in the order in which they run, refusing one listed in the wrong place."""
    defenses, observers = (
        [BoundPlugin(*pair) for pair in listed.items()]
        for listed in (config.defenses, config.observers)
    )
    if len(rules := [plugin.name for plugin in defenses if "aggregate" in plugin.hooks]) > 1:
        raise ConfigError(f"{' and '.join(rules)} each aggregate the round. List one of them.")
    for plugin in observers:
        if plugin.name in config.defenses or plugin.hooks.keys() - {"start_run", "post_round"}:
            raise ConfigError(f"{plugin.name} does more than observe. List it under defenses only.")
    for plugin in defenses:
        if "tamper" in plugin.hooks:
            raise ConfigError(f"{plugin.name} stages attacks, which only the config's drill may.")
    return [*defenses, *observers, *([BoundPlugin("drill", config.drill)] if config.drill else [])]


def call_hook(hook: pluggy.HookImpl, **arguments: object) -> Any:
    """Call one implementation with the arguments that it names."""
    return hook.function(*(arguments[name] for name in hook.argnames))


@contextmanager
def errors_named_after(name: str, hook: str) -> Iterator[None]:
    """Put a plugin's name on whatever it raises."""
    try:
        yield
    except FedSafeError as error:
        error.args = (f"{name}: {error}",)
        raise
    except Exception as error:
        if isinstance(error, SkipRound) and hook in JUDGING_HOOKS:
            raise
        raise PluginError(f"{name}: {hook} raised {type(error).__name__}: {error}") from error


def read_hooks(name: str, plugin: Plugin | type[Plugin]) -> dict[str, pluggy.HookImpl]:
    """Return a plugin's hooks, refusing what pluggy would let pass in silence.

    Given the class, as on a client, it returns the client-side hooks alone.
    """
    kind = plugin if isinstance(plugin, type) else type(plugin)
    # Looked up on the class, so that no property runs.
    members = {key: value for base in kind.__mro__[::-1] for key, value in vars(base).items()}
    methods = {}
    for key, member in members.items():
        function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
        if key in HOOKS or (inspect.isfunction(function) and hasattr(function, "fedsafe_impl")):
            if problem := _hook_problem(key, function, static=function is not member):
                raise ConfigError(f"{name}: {problem}")
            if plugin is not kind or key in CLIENT_HOOKS:
                methods[key] = getattr(plugin, key)
    if not methods and plugin is not kind:
        raise ConfigError(f"{name} has no hooks. Mark at least one method with @hookimpl.")
    manager = pluggy.PluginManager("fedsafe")
    manager.add_hookspecs(specs)
    try:
        manager.register(SimpleNamespace(**methods), name)
    except pluggy.PluginValidationError as error:
        raise ConfigError(str(error)) from None
    return {key: getattr(manager.hook, key).get_hookimpls()[0] for key in methods}


def _hook_problem(key: str, function: Any, static: bool) -> str | None:
    if key not in HOOKS:
        return unknown_name("hook", key, HOOKS)
    if not hasattr(function, "fedsafe_impl"):
        return f"{key} would never run. Put @hookimpl directly above its def."
    if any(function.fedsafe_impl.values()):
        return f"@hookimpl takes no options on {key}: plugins run in the order of the config."
    if key in CLIENT_HOOKS and not static:
        return f"{key} runs on clients, which have no options. Make it a @staticmethod."
    for parameter in inspect.signature(function).parameters.values():
        if (
            parameter.default is not parameter.empty
            or parameter.kind > parameter.POSITIONAL_OR_KEYWORD
        ):
            return (
                f"the argument {parameter.name!r} of {key} would never get a value. "
                "Make it a plain argument with no default."
            )
    return None
