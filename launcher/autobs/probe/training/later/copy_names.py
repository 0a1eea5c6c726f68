"""Finds the names that the script takes from its config's file name, for files that it will write after the trial."""

import contextlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from autobs.core.protocol import COPY_TAG
from autobs.probe.server import libraries
from autobs.probe.training.later import intervals


def derived() -> Iterator[str]:
    """Each is a name that the running script holds, or a piece of its source that will make one."""
    if not (copy := re.search(rf"{re.escape(COPY_TAG)}\w+\.\w+", " ".join(sys.argv))):
        return
    holders = set()
    for name, text in intervals.texts():
        if copy[0] in text and re.fullmatch(r"\w+", name):
            holders.add(name)
        if copy[0].rpartition(".")[0] in text.replace(copy[0], ""):
            yield text[:200]
    holder = rf"\b({'|'.join(holders)})\b"
    naming = rf"{holder}\W{{0,3}}\.(stem|with_suffix)\b|splitext\(.*{holder}.*\)\[0]|{holder}\S*\.replace\(.\.\w+"
    for path in libraries.user_files() if holders else ():
        with contextlib.suppress(OSError):
            lines = Path(path).read_text(errors="replace").splitlines()
            yield from (line.strip()[:200] for line in lines if re.search(naming, line))
