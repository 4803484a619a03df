"""A `ServerApp` that runs another one defended, so that only `pyproject.toml` is edited.

[tool.flwr.app.components]
serverapp = "fedsafe_flower.serverapp:app"

[tool.flwr.app.config]
fedsafe = "multi-krum"
fedsafe-serverapp = "my_app.server_app:app"
"""

import pkgutil
import sys
from pathlib import Path
from typing import Any

import flwr.server.strategy
import flwr.serverapp.strategy
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedsafe_flower._bundle import check_bundle
from fedsafe_flower._defend import defend
from fedsafe_flower._seams import callers, is_simulation
from fedsafe_flower.strategy import GuardedStrategy
from fedsafe_plugins import ConfigError, Guard, Installation, config_source

WRAPPER = f"{__name__}:app"
APP_KEY = "fedsafe-serverapp"
# A run of either API begins with one of these.
FIRST_USES = {"start", "configure_train", "initialize_parameters", "configure_fit"}

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Run the app named in the run config, defending each strategy when it is first used."""
    reference = str(context.run_config.get(APP_KEY, ""))
    original = _load(reference)
    guard = Guard.from_config(config_source(context.run_config, _folder(reference)))
    # Already here, as the app may message its nodes before it uses a strategy.
    check_bundle(guard.config, grid, is_simulation(grid), context)

    def defend_on_first_use(strategy: Any, name: str) -> Any:
        # A strategy that runs inside a defended one, as under a privacy wrapper, is covered.
        if (
            name in FIRST_USES
            and vars(strategy).get("fedsafe_guard") is not guard
            and not any(isinstance(variables["self"], GuardedStrategy) for variables in callers())
        ):
            defend(strategy, guard)
        return object.__getattribute__(strategy, name)

    with Installation("Flower") as installation:
        installation.act_as_server(guard)
        # Only this reaches every subclass, whatever it overrides and wherever it is built.
        for base in (flwr.serverapp.strategy.Strategy, flwr.server.strategy.Strategy):
            installation.replace(base, "__getattribute__", defend_on_first_use)
        original(grid, context)


def _load(reference: str) -> ServerApp:
    advice = f'Set {APP_KEY} = "my_app.server_app:app" under [tool.flwr.app.config].'
    try:
        original = pkgutil.resolve_name(reference)
    except (ValueError, ImportError, AttributeError) as error:
        raise ConfigError(f"Can't load the ServerApp {reference!r}: {error}. {advice}") from error
    if not isinstance(original, ServerApp) or original is app:
        raise ConfigError(f"{reference!r} is not the app's own ServerApp. {advice}")
    return original


def _folder(reference: str) -> Path:
    module = reference.partition(":")[0]
    file = Path(str(sys.modules[module].__file__))
    return file.parents[module.count(".") + (file.stem == "__init__")]
