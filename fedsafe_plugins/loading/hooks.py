"""Checking a plugin's hooks against the contract, and calling them under the plugin's name."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import pluggy

from fedsafe_hooks import ConfigError, FedSafeError, Plugin, PluginError, SkipRound, specs
from fedsafe_hooks.errors import unknown_name

HOOKS = [name for name, spec in vars(specs).items() if hasattr(spec, "fedsafe_spec")]
JUDGING_HOOKS = {"score_clients", "pre_aggregate", "aggregate", "post_aggregate"}
CLIENT_HOOKS = {"record_training", "answer_server"}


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
