"""What a component of an app does, read from its source. Nothing is imported or run."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

from fedsafe_hooks import ConfigError


class Code:
    """A component such as `my_app.server_app:app`, with each module of the app that it imports."""

    def __init__(self, folder: Path, reference: str) -> None:
        self.imports: set[str] = set()
        """Full dotted names, such as `fedsafe_flower.defend`."""
        self._calls: list[tuple[str, ast.Call]] = []
        self._trees: dict[str, ast.Module] = {}
        module, _, attribute = reference.partition(":")
        if not all(name.isidentifier() for name in (*module.split("."), *attribute.split("."))):
            raise ConfigError("it is not of the form my_app.module:app")
        # A component may also come from an installed package.
        roots = [root for root in (folder, *map(Path, sys.path)) if _file_of(root, module)]
        if not roots:
            raise ConfigError(f"there is no module {module}")
        self._root = roots[0]
        self._read(module)
        if not {attribute.partition(".")[0], "*"} & set(_defined(self._trees[module])):
            raise ConfigError(f"{module} has no {attribute}")

    def calls(self, function: str) -> list[ast.Call]:
        """Each call of a function, given by its full name, under whatever name it was imported."""
        return [call for name, call in self._calls if name == function]

    def uses(self, package: str) -> bool:
        """Whether it imports the package, or anything from it."""
        return any(f"{name}.".startswith(f"{package}.") for name in self.imports)

    def _read(self, module: str) -> None:
        if not module or module in self._trees:
            return
        if file := _file_of(self._root, module):
            tree = self._trees[module] = _parse(file)
            package = module if file.stem == "__init__" else module.rpartition(".")[0]
            imports = list(_imports(tree, package))
            self._note_calls(tree, {alias: meaning for _, alias, meaning in imports})
            for name, _, _ in imports:
                self.imports.add(name)
                self._read(name)
        self._read(module.rpartition(".")[0])

    def _note_calls(self, tree: ast.Module, meanings: dict[str, str]) -> None:
        # A name that no import explains may have come from an adapter's `import *`.
        stars = (x[:-1] for x in meanings.values() if x.startswith("fedsafe") and x.endswith("*"))
        starred = next(stars, "")
        for node in ast.walk(tree):
            if isinstance(node, ast.Call):
                first, dot, rest = ast.unparse(node.func).partition(".")
                self._calls.append((meanings.get(first, starred + first) + dot + rest, node))


def defined_names(folder: Path, module: str) -> set[str] | None:
    """The top-level names of a module in the folder, or None if it holds no such module."""
    file = _file_of(folder, module)
    return set(_defined(_parse(file))) if file else None


def _parse(file: Path) -> ast.Module:
    try:
        return ast.parse(file.read_bytes(), file.name)
    except (OSError, SyntaxError, ValueError) as error:
        raise ConfigError(f"{file} doesn't parse: {error}") from error


def _file_of(root: Path, module: str) -> Path | None:
    path = root.joinpath(*module.split("."))
    files = (path / "__init__.py", path.with_name(f"{path.name}.py"))
    return next((file for file in files if file.is_file()), None)


def _imports(tree: ast.Module, package: str) -> Iterator[tuple[str, str, str]]:
    """Yield what is imported, the name that this binds, and what that name stands for."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                yield alias.name, alias.asname or top, alias.name if alias.asname else top
        elif isinstance(node, ast.ImportFrom):
            parents = package.split(".")
            base = parents[: len(parents) + 1 - node.level] if node.level else []
            for alias in node.names:
                name = ".".join(filter(None, [*base, node.module, alias.name]))
                yield name, alias.asname or (name if alias.name == "*" else alias.name), name


def _defined(tree: ast.AST) -> Iterator[str]:
    """The names that a module binds at its top level."""
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.alias):
            yield node.asname or node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        else:
            yield from _defined(node)
