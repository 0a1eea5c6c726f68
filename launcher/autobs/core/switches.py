"""Recognises the settings that may turn activation checkpointing on or off, and what to type for each state."""

import re
from collections.abc import Sequence

from autobs.core import names
from autobs.core.arguments import OPPOSITES, Setting

_OFF = ("none", "never", "disabled", "off", "no")


def as_switch(spellings: Sequence[str], value: object, choices: Sequence[object] = ()) -> Setting | None:
    """A setting whose name suggests activation checkpointing, and whose value is a truth value or a mode."""
    text = str(value)
    if not (names.suggest(names.CHECKPOINTING, spellings) and re.fullmatch(r"\w+", text)):
        return None
    if value is None and not choices:  # The script decides later.
        return Setting(spellings[0], None, tuple(spellings[1:]), states=("False", "True"))
    if isinstance(value, bool | str) or value in (0, 1):
        for pair in OPPOSITES:
            if text.lower() in pair:
                states = tuple(each.capitalize() if text.istitle() else each for each in pair)
                return Setting(spellings[0], pair.index(text.lower()), tuple(spellings[1:]), states=states)
    modes = [each for each in (text, *choices, "none", "full") if isinstance(each, str) and each in (choices or [each])]
    off, on = ([each for each in modes if (each.lower() in _OFF) is is_off] for is_off in (True, False))
    if isinstance(value, str) and off and on and all(re.fullmatch(r"\w+", each) for each in (off[0], on[0])):
        return Setting(spellings[0], int(text == on[0]), tuple(spellings[1:]), states=(off[0], on[0]))
    return None
