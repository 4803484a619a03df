"""A Flower app's folder: its settings, its code, and the bundle that Flower would make of it."""

import io
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from flwr.cli import build
from flwr.common.config import flatten_dict, get_project_config

from fedsafe_flower.serverapp import APP_KEY, WRAPPER
from fedsafe_plugins import (
    CONFIG_KEY,
    ConfigError,
    ConfigSource,
    FedSafeError,
    config_source,
    guard_table,
    literal,
    names_a_file,
    refuse_output_in,
)
from fedsafe_plugins.doctor.source_code import Code
from fedsafe_plugins.doctor.stub_imports import read_guard

BOTH = (
    "The app has both the wrapper and a defend() call, and a strategy takes one guard. Remove the "
    f"call, or set serverapp back to the value of {APP_KEY}."
)


class App:
    """What the folder holds, as Flower reads it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        try:
            project = get_project_config(self.folder)
        except (OSError, ValueError) as error:
            cause = " ".join(str(error).split()).rstrip(".")
            raise ConfigError(
                f"Flower can't read {folder} as an app: {cause}. Name the folder of an app whose "
                "pyproject.toml has [tool.flwr.app]."
            ) from error
        settings = project["tool"]["flwr"]["app"]
        self.dependencies: list[str] = project["project"].get("dependencies", [])
        self.components: dict[str, Any] = settings["components"]
        self.run_config: dict[str, Any] = flatten_dict(settings.get("config", {}))
        self.wrapped = self.components.get("serverapp") == WRAPPER
        self.guard_keys = [key for key in self.run_config if key.partition(".")[0] == CONFIG_KEY]

    def server(self) -> Code:
        """The code of the app's own ServerApp, behind the wrapper or not."""
        if not self.wrapped:
            return self._code("serverapp", self.components.get("serverapp"))
        if self.run_config.get(APP_KEY, WRAPPER) == WRAPPER:
            raise ConfigError(
                f"The wrapper doesn't know which ServerApp to run. Under [tool.flwr.app.config], "
                f'set {APP_KEY} to what serverapp was before, such as "my_app.server_app:app".'
            )
        return self._code(APP_KEY, self.run_config[APP_KEY])

    def client(self) -> Code:
        """The code of the ClientApp."""
        return self._code("clientapp", self.components.get("clientapp"))

    @contextmanager
    def bundle(self) -> Iterator[Path]:
        """Build the bundle with Flower's own code, and unpack it in a scratch folder."""
        flower: Any = build
        try:
            if hasattr(flower, "build_fab_from_disk"):
                packed = flower.build_fab_from_disk(self.folder)
            else:  # Its name in the oldest releases.
                packed, *_ = flower.build_fab(self.folder)
        except (OSError, ValueError) as error:
            cause = " ".join(str(error).split())
            raise ConfigError(f"Flower can't bundle the app: {cause}") from error
        with tempfile.TemporaryDirectory() as scratch:
            zipfile.ZipFile(io.BytesIO(packed)).extractall(scratch)
            yield Path(scratch)

    def local_source(self) -> ConfigSource:
        """The wrapper's config, as far as it can be read here, whatever is wrong with its paths."""
        value = self.run_config.get(CONFIG_KEY)
        return guard_table(self.run_config) or self.locate(value)

    def locate(self, config: Any) -> ConfigSource:
        """Take a relative path as one from the app's folder."""
        return self.folder / Path(config).expanduser() if names_a_file(config) else config

    def _code(self, key: str, reference: object) -> Code:
        try:
            return Code(self.folder, str(reference))
        except ConfigError as error:
            raise ConfigError(
                f"{key} = {reference!r} can't be loaded: {error}. Correct it in pyproject.toml."
            ) from error


def configs_in_code(server: Code) -> list[Any]:
    """The config of each `defend` call: None where only running the code would tell."""
    configs = []
    for call in [
        *server.calls("fedsafe_flower.defend"),
        *server.calls("fedsafe_flower.GuardedStrategy"),
    ]:
        given = call.args[1:2] + [word.value for word in call.keywords if word.arg == "config"]
        configs.append(literal(given[0]) if given else "auto")
    return configs


def check_installed_paths(run_config: dict[str, Any], bundle: Path) -> None:
    """Raise what the wrapper would raise about paths, once the app runs from an installed copy."""
    source = config_source(run_config, bundle)
    if isinstance(source, Path) and source.is_relative_to(bundle):
        try:
            config = read_guard(source, bundle).config
        except FedSafeError as error:
            name = source.relative_to(bundle)
            raise ConfigError(
                f"{name} names a file that Flower's installed copy of the app lacks. "
                f"Set {CONFIG_KEY} to the config's absolute path on the server."
            ) from error
        refuse_output_in(bundle, config)
