"""What a cell's result depends on besides its settings: code, data and the model."""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

import joblib
from pydantic import BaseModel

from fedsafe_plugins.lab.cell import Cell
from fedsafe_plugins.lab.defense_entries import build_guard
from fedsafe_plugins.lab.fingerprints import (
    OWN_PACKAGES,
    code_paths,
    files_fingerprint,
    fingerprint,
    own_code_paths,
    package_paths,
)
from fedsafe_plugins.lab.llm.cell import LlmSetting
from fedsafe_plugins.lab.model_building import build_model
from fedsafe_plugins.lab.setting import Setting
from fedsafe_plugins.lab.tasks import load_task


def input_fingerprints(
    cells: Sequence[Cell], data: Path, output: Path, features: Path
) -> dict[str, str]:
    """By cell key, a name for the code and the data that the cell would run on now."""

    @cache
    def of_source(source: str | Path) -> str:
        return files_fingerprint([source] if isinstance(source, Path) else _code(source), output)

    @cache
    def of_task(setting: Setting | LlmSetting) -> object:
        if isinstance(setting, LlmSetting):
            return of_source(data / setting.llm)
        task = load_task(setting.source, data, features)
        # The layers and weights also show a change to a file that the model's own code reads.
        model = build_model(setting, task, 0, data)
        module, own_model, _ = setting.model.partition(":")
        return [
            task.fingerprint,
            joblib.hash([tensor.double().numpy() for tensor in model.state_dict().values()]),
            re.sub(r" at 0x\w+", "", repr(model)),
            own_model and of_source(module),
        ]

    listed = {fingerprint(cell.defenses): cell.defenses for cell in cells}
    defenses = {key: set(_sources(build_guard(x).defenses)) for key, x in listed.items()}
    fingerprints = {}
    for cell in cells:
        sources = {
            *defenses[fingerprint(cell.defenses)],
            *_sources([Cell, cell.attack, cell.goals]),
        }
        fingerprints[cell.key] = fingerprint(
            [of_task(cell.setting), sorted(map(of_source, sources))]
        )
    return fingerprints


def _code(module: str) -> list[Path]:
    if (package := module.partition(".")[0]) in OWN_PACKAGES:
        return own_code_paths(module)
    if package in sys.stdlib_module_names:
        return []
    # Outside code may use any part of ours.
    own = [path for name in OWN_PACKAGES for path in package_paths(name)]
    return [*code_paths(package), *own]


def _sources(value: object) -> Iterator[str | Path]:
    """The modules that define some plugins, and the modules and paths in their options."""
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
        yield module
