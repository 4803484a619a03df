"""Describing an installed plugin from its class alone."""

import inspect
from importlib.metadata import entry_points
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from fedsafe_hooks import ConfigError, FedSafeError, Plugin
from fedsafe_hooks.errors import unknown_name
from fedsafe_plugins.loading.entry_points import GROUP, installed_names, load_plugin
from fedsafe_plugins.loading.hooks import HOOKS


def describe(name: str) -> dict[str, Any]:
    """JSON values for one installed name. A plugin that doesn't load has only an `error`."""
    packages = [entry.dist for entry in entry_points(group=GROUP, name=name) if entry.dist]
    if not packages:
        raise ConfigError(unknown_name("defense", name, installed_names()))
    source = {"name": name, "package": packages[0].name, "version": packages[0].version}
    try:
        plugin = load_plugin(name)
    except FedSafeError as error:
        return {**source, "error": str(error)}
    description, _, paper = inspect.cleandoc(plugin.__doc__ or "").partition("Paper:")
    return {
        **source,
        "description": description.strip(),
        "hooks": [hook for hook in HOOKS if hasattr(plugin, hook)],
        "options": [_option(option, field) for option, field in plugin.model_fields.items()],
        "needs": _default_needs(plugin),
        "paper": " ".join(paper.split()) or None,
    }


def _option(name: str, field: FieldInfo) -> dict[str, Any]:
    default = None if field.is_required() else field.get_default(call_default_factory=True)
    return {
        "name": name,
        "required": field.is_required(),
        "default": to_jsonable_python(default, fallback=repr),
        "choices": get_args(field.annotation) if get_origin(field.annotation) is Literal else [],
        "description": field.description,
    }


def _default_needs(plugin: type[Plugin]) -> dict[str, Any] | None:
    """The needs under the default options, or None if they depend on a required one."""

    # Set-up code is left out, as it may load the files that required options name.
    class Unloaded(plugin):  # type: ignore[misc,valid-type]
        def model_post_init(self, context: object, /) -> None:
            pass

    try:
        needs = Unloaded.model_construct().needs
    except AttributeError:
        return None
    shown = ("clients", "evidence", "exchange", "server_model", "server_data")
    return {name: getattr(needs, name) for name in shown}
