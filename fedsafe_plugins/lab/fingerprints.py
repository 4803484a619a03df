"""Short names for settings, files and code, which change whenever those do."""

import ast
import hashlib
import json
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.metadata import packages_distributions
from importlib.util import find_spec
from pathlib import Path

from pydantic_core import to_jsonable_python

from fedsafe_hooks import ConfigError, Options

OWN_PACKAGES = ("fedsafe_hooks", "fedsafe_plugins")

_CHUNK_BYTES = 1 << 20


def fingerprint(value: object) -> str:
    """Of JSON values and options."""

    def describe(part: object) -> object:
        if isinstance(part, Options):
            return [type(part).__module__, type(part).__name__, dict(part)]
        return to_jsonable_python(part, fallback=lambda x: [x.__module__, x.__qualname__])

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
            imported = {module.partition(".")[0] for module, _ in _imports(paths)}
            waiting |= {other for other in imported if not _is_installed(package_paths(other))}
    return [path for name in sorted(found) for path in found[name]]


def own_code_paths(module: str) -> list[Path]:
    """The file of one of this project's modules, and all that it imports from the project.

    So an edit to one built-in defense leaves the results of the others alone. A package counts in
    full, since it may load its modules by name.
    """
    found: dict[str, Path] = {}
    waiting = {module}
    while waiting := waiting - found.keys():
        name = waiting.pop()
        found[name] = path = _own_path(name)
        for source, imported in _imports([path]):
            if source.partition(".")[0] in OWN_PACKAGES:
                submodule = f"{source}.{imported}"
                waiting.add(submodule if imported and _own_path(submodule).exists() else source)
    return [found[name] for name in sorted(found)]


def _own_path(module: str) -> Path:
    package, *parts = module.split(".")
    path = package_paths(package)[0].joinpath(*parts)
    return path if path.is_dir() else path.with_suffix(".py")


def package_paths(package: str) -> list[Path]:
    """Where a top-level package or module lies, found without importing it."""
    spec = None if package == "__main__" else find_spec(package)
    if spec and spec.submodule_search_locations:
        return [Path(folder) for folder in spec.submodule_search_locations]
    return [Path(spec.origin)] if spec and spec.origin and spec.has_location else []


def _is_installed(paths: list[Path]) -> bool:
    # Libraries may lie in any folder on the path, but always beside their metadata.
    return any(any(path.parent.glob("*.dist-info")) for path in paths)


def _imports(paths: list[Path]) -> Iterator[tuple[str, str | None]]:
    """Each module that some files import, with each name that they take from it."""
    for file in (file for path in paths for file in _files(path) if file.suffix == ".py"):
        yield from _imports_in(file.read_bytes())


@lru_cache(maxsize=1024)
def _imports_in(code: bytes) -> list[tuple[str, str | None]]:
    found: list[tuple[str, str | None]] = []
    # A package may hold files that are never imported, such as templates.
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse(code)):
            if isinstance(node, ast.Import):
                found += [(alias.name, None) for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                found += [(node.module, alias.name) for alias in node.names]
    return found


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
