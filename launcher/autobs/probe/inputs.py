"""Finds what a run depends on: the user's modules, the files and variables that it reads, and the libraries."""

import glob
import os
import re
import sys
from collections import Counter
from typing import Any

from autobs.core import names, variables
from autobs.core.arguments import without_settings
from autobs.core.records import digest
from autobs.probe import environment, libraries
from autobs.probe.reporter import Reporter

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".jsonnet", ".toml", ".ini", ".cfg", ".conf", ".gin", ".py", ".args")
_MOST_FILES = 200  # The files are limited, since a dataset may consist of JSON files.
_MOST_IN_A_FOLDER = 50  # This limit keeps a dataset's folder from using up all of `_MOST_FILES`.
# An argument that is a number or ends in one, such as `--epochs=90`. `--local-rank=0` differs by rank, and is left out.
_NUMBER = r"(?!.*local.rank)(.*=)?-?[\d.]+(e-?\d+)?"


class Inputs:
    """Records the files and variables that are read until `collect` is called. autobs's own variables always count."""

    def __init__(self, reporter: Reporter, scratch: str) -> None:
        self._reporter, self._skipped = reporter, (libraries.OUR_FOLDER, scratch + os.sep, "/proc/", "/sys/", "/dev/")
        self._in_folder: Counter[str] = Counter()
        self._configs: set[str] = set()
        self._read_before_first_batch: set[str] = set()
        self._variables: set[str] = set()
        # The training observer sets `has_drawn` when the script first asks a DataLoader for a batch.
        self._is_watching, self.has_drawn = True, False
        sys.addaudithook(self._audit)
        environment.on_read(self._variable_read)

    def collect(self) -> dict[str, Any]:
        """Stop recording, and return what the run depends on, as fields of the report."""
        self._is_watching = False
        modules = {path for path in libraries.user_files() if not path.startswith(self._skipped)}
        packages = sorted({name for folder in sys.path for name in glob.glob("*.dist-info", root_dir=folder or ".")})
        words = without_settings(sys.argv[1:], names.varies_in_a_sweep)
        # The numbers count, since a wrapper script may have acted on them.
        numbers = [word for word in words if re.fullmatch(_NUMBER, word)]
        return {
            "sources": tuple(sorted(self._configs | modules)),
            "files_read": tuple(sorted(self._read_before_first_batch | modules)),
            "environment_read": tuple(sorted(self._variables)),
            "surroundings": digest(sys.version, packages, numbers),
        }

    def _variable_read(self, name: str) -> None:
        if name in variables.ALL:
            self._reporter.update(variables_read=tuple(sorted({*self._reporter.report.inputs.variables_read, name})))
        elif self._is_watching and name not in self._variables and not _is_read_internally_by_a_library():
            self._variables.add(name)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        """Record the configs that the script reads, and the files and folders that it reads before its first batch."""
        if event not in ("open", "os.listdir", "os.scandir") or not self._is_watching:
            return
        name = str(args[0])
        is_config = name.endswith(_CONFIG_SUFFIXES) and len(self._configs) < _MOST_FILES
        is_early = not (self.has_drawn or name.endswith(".pyc")) and len(self._read_before_first_batch) < _MOST_FILES
        if (is_config or is_early) and (event != "open" or args[2] & os.O_ACCMODE == os.O_RDONLY):
            name = os.path.abspath(name)
            if libraries.is_library(name + os.sep) or name.startswith(self._skipped):
                return
            # Imports list these folders, and so does a library that looks for its plugins.
            import_folders = map(os.path.abspath, (*sys.path, *sys.path_importer_cache))
            is_for_an_import = event != "open" and name in import_folders
            if not is_for_an_import:
                if is_config:
                    self._configs.add(name)
                folder = os.path.dirname(name)
                self._in_folder[folder] += 1
                if is_early and self._in_folder[folder] <= _MOST_IN_A_FOLDER:
                    self._read_before_first_batch.add(name)


def _is_read_internally_by_a_library() -> bool:
    """Whether torch, or a library that is being imported, is the one that reads the current variable.

    Those reads are ignored: torch alone reads hundreds of switches for debugging.
    """
    for frame in libraries.calling_frames():
        path = frame.f_code.co_filename
        if not libraries.is_library(path):
            return False
        if frame.f_code.co_name == "<module>" or "/torch/" in path:
            return True
    return False
