"""Gathers the options. The command line wins, then variables, then files."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from autobs.core.errors import UsageError, nearest
from autobs.core.options import OPTIONS, Options, field_name, own_name
from autobs.launch.files import read_text

_PREFIX = "AUTOBS_"
_PASTED_SPACES = r"(?m)^[ \xa0]+|[ \xa0]+(?=[=#]|$)|(?<==)[ \xa0]+"  # Web pages have no-break ones.


def gather(typed: Mapping[str, Sequence[str]], environ: Mapping[str, str] = os.environ) -> Options:
    given = dict(_from_variables(environ)) | {flag: _read(flag, texts, flag) for flag, texts in typed.items()}
    values: dict[str, Any] = {}
    for path in _files(given.get("--settings")):
        values |= _from_file(path)
    return Options(**{field_name(flag): value for flag, value in (values | given).items()})


def _read(flag: str, texts: Sequence[str], source: str) -> Any:
    option = OPTIONS[flag]
    values = tuple(option.read(text, source) for text in texts)
    return values if option.repeats else values[-1]


def _flag(key: str) -> str:
    return own_name("--" + re.sub(r"[_\s]", "-", key.strip().lower()).lstrip("-"))


def _from_variables(environ: Mapping[str, str]) -> Iterator[tuple[str, Any]]:
    if ranks := environ.get("PET_NPROC_PER_NODE"):
        yield "--nproc", _read("--nproc", [ranks], "PET_NPROC_PER_NODE")
    for name, text in environ.items():
        if not name.startswith(_PREFIX) or not text.strip():
            continue
        if (flag := _flag(name.removeprefix(_PREFIX))) not in OPTIONS:
            right = _PREFIX + field_name(nearest(flag, OPTIONS)).upper()
            raise UsageError(f"there is no setting {name}", f"the nearest is {right}")
        separator = os.pathsep if OPTIONS[flag].is_path else ","
        yield flag, _read(flag, text.split(separator) if OPTIONS[flag].repeats else [text], name)


def _files(named: str | None) -> list[Path]:
    """The nearest pyproject.toml, then the nearest autobs.toml within that project."""
    project, own = [], [Path(named)] if named else []
    for folder in (Path.cwd(), *Path.cwd().parents):
        if not own and os.path.isfile(folder / "autobs.toml"):
            own = [folder / "autobs.toml"]
        if os.path.isfile(folder / "pyproject.toml"):
            project = [folder / "pyproject.toml"]
            break
    return project + own


def _from_file(path: Path) -> dict[str, Any]:
    values = {}
    for key, value in _table(path).items():
        flag = _flag(key)
        if flag not in OPTIONS or flag == "--settings":
            right = nearest(flag, OPTIONS.keys() - {"--settings"}).lstrip("-")
            raise UsageError(f"{path}: there is no setting {key[:80]!r}", f"the nearest is {right}")
        if flag in values:
            raise UsageError(f"{path}: {key} is set twice", "remove one")
        option, source = OPTIONS[flag], f"{path}: {key}"
        items = value if isinstance(value, list) and option.repeats else [value]
        if any(isinstance(item, list | dict) for item in items):
            raise UsageError(f"{source} cannot be a list or a table", "give one value")
        texts = [str(item) for item in items]
        if option.is_path:  # From the file's folder, wherever the command runs.
            texts = [str(path.parent / option.read(text, source)) for text in texts]
        values[flag] = _read(flag, texts, source)
    return values


def _table(path: Path) -> dict[str, Any]:
    is_project, text = path.name == "pyproject.toml", ""
    try:
        text = read_text(path)
        document = tomllib.loads(re.sub(_PASTED_SPACES, lambda spaces: " " * len(spaces[0]), text))
    except (ValueError, RecursionError) as problem:
        if is_project and "autobs" not in text:  # Not ours to judge.
            return {}
        what = f"is not TOML: {problem}" if text else problem
        raise UsageError(f"{path} {what}", 'settings are lines such as goal = "fit"') from None
    if is_project:
        document = {"tool": document.get("tool", {})}
    elif "tool" not in document and "autobs" not in document:
        return document
    tool = document.pop("tool", None)
    table = tool.get("autobs", {}) if isinstance(tool, dict) else document.pop("autobs", tool)
    if not isinstance(table, dict):
        raise UsageError(f"{path}: autobs must be a table", "start the settings with the line [tool.autobs]")
    return document | table
