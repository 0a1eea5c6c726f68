"""Which of a script's imports are libraries that may be imported ahead of it."""

import ast
import contextlib
import functools
import importlib.machinery
import os
import re
import site
import sys
import sysconfig
from collections.abc import Generator, Iterator, Sequence

from autobs.core.protocol import Program

_GRAPH_WORDS = rb"CUDAGraph|cuda\.graph|cuda_?graph|graphed_callables|captured_training|reduce-overhead"
_before_change: set[str] | None = None


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
    return tuple(f"{spell(folder)}/" for folder in folders for spell in (str, os.path.realpath))


def is_library(file: str | None) -> bool:
    """All else is the user's own code, which must run afresh in each trial."""
    return not file or not os.path.isabs(file) or file.startswith(_library_folders())


def user_files() -> set[str]:
    files = (_file_of(module) for name, module in list(sys.modules.items()) if name.split(".")[0] != "autobs")
    return {file for file in files if file and not is_library(file)}


def _file_of(module: object) -> str | None:
    """Without waking a lazy module."""
    with contextlib.suppress(AttributeError, TypeError):
        file = object.__getattribute__(module, "__dict__").get("__file__")
        return file if isinstance(file, str) else None
    return None


def user_code_mentions_graphs() -> bool:
    for path in user_files():
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if path.endswith(".py") and re.search(_GRAPH_WORDS, file.read()):
                return True
    return False


def note_changed_variable() -> None:
    """Packages that come after this may read it as they load, even in native code."""
    global _before_change
    _before_change = _before_change or {name.partition(".")[0] for name in sys.modules}


def safe_to_preload() -> tuple[str, ...]:
    """The libraries' modules that this rank has imported."""
    return tuple(
        name
        for name, module in list(sys.modules.items())
        if (file := _file_of(module))
        and is_library(file)
        and not name.startswith("__")
        and (_before_change is None or name.partition(".")[0] in _before_change)
    )


def leading(program: Program) -> list[str]:
    """The import statements of libraries that the script runs before it does anything else."""
    seen: set[str] = set()
    if program.is_module:
        return list(_of_module(program.script, seen, as_main=True))
    return list(_of_file(program.script, "", seen))


def _of_module(name: str, seen: set[str], as_main: bool = False) -> Generator[str, None, bool]:
    """Returns whether the user's module `name` does nothing that a later import could depend on."""
    parts = [*name.split("."), *["__main__"] * as_main]
    path: Sequence[str] | None = sys.path
    for depth in range(1, len(parts) + 1):
        prefix = ".".join(parts[:depth])
        spec = path and importlib.machinery.PathFinder.find_spec(parts[depth - 1], list(path))
        if not spec:
            break
        path = spec.submodule_search_locations and list(
            getattr(spec.submodule_search_locations, "_path", None) or spec.submodule_search_locations
        )
        if spec.origin and prefix not in seen:
            seen.add(prefix)
            if not (yield from _of_file(spec.origin, prefix if path else prefix.rpartition(".")[0], seen)):
                return False
    return True


def _of_file(path: str, package: str, seen: set[str]) -> Generator[str, None, bool]:
    try:
        with open(path, "rb") as file:
            statements = ast.parse(file.read()).body
    except (OSError, SyntaxError, ValueError):
        return False
    for statement in statements:
        if not isinstance(statement, ast.Import | ast.ImportFrom):
            if not _is_inert(statement):
                return False
            continue
        for name, source in _imports_in(statement, package):
            if not _is_users(name.partition(".")[0]):
                yield source
            elif not (yield from _of_module(name, seen)):
                return False
    return True


def _imports_in(statement: ast.Import | ast.ImportFrom, package: str) -> Iterator[tuple[str, str]]:
    for alias in statement.names:
        if isinstance(statement, ast.Import):
            yield alias.name, f"import {alias.name}"
        elif statement.module != "__future__":
            parents = package.split(".")[: len(package.split(".")) - statement.level + 1] * bool(statement.level)
            module = ".".join(filter(None, (*parents, statement.module)))
            yield f"{module}.{alias.name}", f"from {module} import {alias.name}"


def _is_users(top_level: str) -> bool:
    if top_level in sys.modules:
        return False
    spec = importlib.machinery.PathFinder.find_spec(top_level)
    if spec is None:  # Built in, missing, or found by a finder of its own, as editable installs are.
        return False
    return not is_library(spec.origin or next(iter(spec.submodule_search_locations or ()), None))


def _is_inert(statement: ast.stmt) -> bool:
    """Definitions and constants. Anything that calls or sets a key might prepare for a later import."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return True
    effects = ast.Call | ast.Subscript | ast.Attribute
    return isinstance(statement, ast.Expr | ast.Assign | ast.AnnAssign) and not any(
        isinstance(node, effects) for node in ast.walk(statement)
    )
