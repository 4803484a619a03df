"""What a cell's result depends on besides its settings: code and data."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

from pydantic import BaseModel

from fedsafe_plugins.engine.guard import Guard
from fedsafe_plugins.lab.federation import Setting
from fedsafe_plugins.lab.fingerprints import (
    OWN_PACKAGES,
    code_paths,
    files_fingerprint,
    fingerprint,
    package_paths,
)
from fedsafe_plugins.lab.grid import Cell
from fedsafe_plugins.lab.llm.cell import LlmSetting
from fedsafe_plugins.lab.tasks import load_task


def input_fingerprints(
    cells: Sequence[Cell], data: Path, output: Path, features: Path
) -> dict[str, str]:
    """By cell key, a name for the code and the data that the cell would run on now."""

    @cache
    def of_source(source: str | Path) -> str:
        paths = [source] if isinstance(source, Path) else code_paths(source)
        return files_fingerprint(paths, skip=output)

    @cache
    def of_data(setting: Setting | LlmSetting) -> str:
        if isinstance(setting, LlmSetting):
            return of_source(data / setting.llm)
        return load_task(setting.source, data, features).fingerprint

    # The engine and the simulation shape every result, and built-in plugins share their code.
    own = files_fingerprint(path for name in OWN_PACKAGES for path in package_paths(name))
    listed = {fingerprint(cell.defenses): cell.defenses or [] for cell in cells}
    defenses = {key: Guard.from_config({"defenses": x}).defenses for key, x in listed.items()}
    fingerprints = {}
    for cell in cells:
        plugins = [defenses[fingerprint(cell.defenses)], cell.attack, cell.goals]
        sources = sorted({of_source(source) for source in _sources(plugins)})
        fingerprints[cell.key] = fingerprint([own, of_data(cell.setting), sources])
    return fingerprints


def _sources(value: object) -> Iterator[str | Path]:
    """The packages that define some plugins, and the packages and paths in their options."""
    if isinstance(value, BaseModel):
        classes = [kind for kind in type(value).__mro__ if kind not in BaseModel.__mro__]
        yield from _sources([classes, dict(value)])
    elif isinstance(value, Mapping):
        yield from _sources(list(value.values()))
    elif isinstance(value, list | tuple | set | frozenset):
        for item in value:
            yield from _sources(item)
    elif isinstance(value, Path) or (isinstance(value, str) and os.path.isfile(value)):
        yield Path(value)
    elif callable(value) and (module := getattr(value, "__module__", None)):
        yield module.partition(".")[0]
