"""Short names for settings, files and code, which change whenever those do."""

import ast
import hashlib
import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.metadata import packages_distributions
from importlib.util import find_spec
from pathlib import Path

from fedsafe_hooks import ConfigError, Options

OWN_PACKAGES = ("fedsafe_hooks", "fedsafe_plugins")

_CHUNK_BYTES = 1 << 20


def fingerprint(value: object) -> str:
    """Of JSON values and options."""

    def describe(options: Options) -> object:
        return [type(options).__module__, type(options).__name__, options.model_dump(mode="json")]

    text = json.dumps(value, default=describe, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def files_fingerprint(paths: Iterable[Path], skip: Path | None = None) -> str:
    """Of what some files and folders hold, wherever they lie, but for the subfolder `skip`."""
    return fingerprint(
        [
            {str(file.relative_to(path)): _content_hash(file) for file in _files(path, skip)}
            for path in paths
        ]
    )


def code_paths(package: str) -> list[Path]:
    """The files and folders of a top-level package or module, and those of its helpers.

    The helpers of an installed package are the rest of its distribution. Those of a package in
    development are whatever it imports that isn't installed either.
    """
    found: dict[str, list[Path]] = {}
    waiting = {package}
    while waiting := waiting - {*found, *OWN_PACKAGES, *sys.stdlib_module_names}:
        name = waiting.pop()
        found[name] = paths = package_paths(name)
        if _is_installed(paths):
            owners = packages_distributions()
            waiting |= {other for other in owners if owners[other] == owners.get(name)}
        else:
            imported = set(_imported_packages(paths))
            waiting |= {other for other in imported if not _is_installed(package_paths(other))}
    return [path for name in sorted(found) for path in found[name]]


def package_paths(package: str) -> list[Path]:
    """Where a top-level package or module lies, found without importing it."""
    spec = None if package == "__main__" else find_spec(package)
    if spec and spec.submodule_search_locations:
        return [Path(folder) for folder in spec.submodule_search_locations]
    return [Path(spec.origin)] if spec and spec.origin and spec.has_location else []


def _is_installed(paths: list[Path]) -> bool:
    # Libraries may lie in any folder on the path, but always beside their metadata.
    return any(any(path.parent.glob("*.dist-info")) for path in paths)


def _imported_packages(paths: list[Path]) -> Iterator[str]:
    for file in (file for path in paths for file in _files(path) if file.suffix == ".py"):
        # A package may hold files that are never imported, such as templates.
        with suppress(SyntaxError):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.Import):
                    yield from (alias.name.partition(".")[0] for alias in node.names)
                elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                    yield node.module.partition(".")[0]


def _files(path: Path, skip: Path | None = None) -> list[Path]:
    files = [path]
    for folder, subfolders, names in os.walk(path, followlinks=True):
        subfolders[:] = [x for x in subfolders if _counts(x) and Path(folder, x).absolute() != skip]
        files += [Path(folder, name) for name in names if _counts(name)]
    return [file for file in files if file.is_file()]


def _counts(name: str) -> bool:
    """Python, editors and version control write these by themselves."""
    return not name.startswith((".", "__pycache__"))


def _content_hash(file: Path) -> str:
    digest = hashlib.sha256()
    try:
        with file.open("rb") as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                digest.update(chunk)
    except OSError as error:
        raise ConfigError(f"Can't read {file}: {error.strerror}.") from error
    return digest.hexdigest()
