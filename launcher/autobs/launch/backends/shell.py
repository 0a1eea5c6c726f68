"""Finds a shell script that gives its arguments to several programs, of which a trial reaches only the first."""

import re

_ALL_ARGUMENTS = r"\$\{?[@*]"
_ONLY_LOOKS = r"(echo|printf|set|test|for|case|\[+|\w+=\S*getopt)\s"
_KEYWORD = r"(if|then|elif|else|fi|case|esac|for|while|until|do|done)\b\s*"


def lines_that_share_arguments(text: str) -> list[int]:
    """The numbers of the lines, if one run may pass through two of them, or through one in a `for` loop."""
    pattern, lines, loops = _ALL_ARGUMENTS, list[int](), list[str]()
    branches: list[tuple[list[int], list[int]]] = []  # The lines before each open `if` or `case`, and its worst branch.
    for number, statement in _statements(text):
        is_plain = not re.match(_ONLY_LOOKS, statement)
        keyword = found[1] if (found := re.match(_KEYWORD, statement)) else statement
        if keyword in ("if", "case"):
            branches.append((lines, []))
        elif keyword in ("elif", "else", ";;", "fi", "esac") and branches:
            before, worst = branches.pop()
            worst = max(worst, lines, key=len)
            branches += [] if keyword in ("fi", "esac") else [(before, worst)]
            lines = max(worst, before, key=len) if keyword in ("fi", "esac") else before
        loops = (
            [*loops, keyword] if keyword in ("for", "while", "until") else loops[:-1] if keyword == "done" else loops
        )
        command = statement[found.end() :] if found else statement
        if not (is_plain and re.search(pattern, command)) or re.match(_ONLY_LOOKS, command):
            lines = [] if re.match(r"exit\b", command) else lines
        elif assigned := re.fullmatch(r"""(?:export |local )?(\w+)\+?=("[^"]*"|\(.*\)|\S*)""", command):
            pattern += rf"|\$\{{?{assigned[1]}\b"
        elif len(lines := [*lines, *[number] * (1 + ("for" in loops))]) > 1:
            return sorted(set(lines))
    return []


def _statements(text: str) -> list[tuple[int, str]]:
    found, line = [], ""
    for number, part in enumerate(text.splitlines(), 1):
        line += re.sub(r"(^|\s)#.*", "", part)
        if line.endswith("\\"):
            line = line[:-1]
        else:
            found += [(number, each.strip()) for each in re.split(r"(;;)|;|&&", line) if each and each.strip()]
            line = ""
    return found
