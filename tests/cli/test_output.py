"""The terminal, the log, the report and the help."""

import contextlib
import os
import re
import shlex
import sys
import termios
from xml.etree import ElementTree

import pytest

from autobs import __version__
from support import LAUNCH, STORED_PLAN

MARKUP = "[bold red]it's <script>x</script> $HOME[/]"
SEARCH = ("train.py", "--max-batch-size", 32, "--dry-run")
NOTED = {"options": "parser.add_argument('--note')"}


def in_terminal(project, *args, columns, **env):
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (40, columns))
    launcher = project.start(*args, env={"TERM": "xterm", "COLUMNS": str(columns)} | env, stderr=theirs)
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as screen:
        while chunk := screen.read(4096):
            shown += chunk
    launcher.communicate()
    return shown.decode()


def test_a_terminal_gets_progress_and_bars_and_no_markup_is_read(project):
    project.toy(**NOTED)
    shown = in_terminal(project, *SEARCH, "--", "--note", MARKUP, columns=100)
    assert "trial 1: the script as written" in shown and "░" in shown and "\x1b[32mfits" in shown
    assert shlex.quote(MARKUP) in shown


@pytest.mark.slow
def test_a_narrow_terminal_without_colour(project):
    project.toy()
    shown = in_terminal(project, *SEARCH, columns=50, NO_COLOR="1")
    assert not re.search(r"\x1b\[[\d;]*3\dm", shown)
    lines = re.split(r"[\r\n]", re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", shown))
    assert [line[:8] for line in lines if len(line) > 50] == ["command:"]


def test_a_log_gets_plain_lines_and_the_report_keeps_text_as_text(project):
    project.toy(**NOTED)
    done = project.launch(*SEARCH, "--report", "out/report.html", "--", "--note", MARKUP, "--room", 20)
    assert done.out == "" and all(
        line.startswith(("autobs: ", "#SBATCH ")) and line.isprintable() for line in done.err.splitlines()
    )
    assert MARKUP in shlex.split(done.command)
    page = (project.root / "out/report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page and "http" not in page
    memory, speed = (ElementTree.fromstring(svg) for svg in re.findall(r"<svg.*?</svg>", page))
    assert {"limit", "choice", "fits", "failed"} <= {shape.get("class") for shape in memory}
    assert len(memory.findall("circle")) >= len(speed.findall("circle")) > 1
    assert "limited by memory" in page


@pytest.mark.parametrize(("question", "answer"), [("--help", "Examples:"), ("--version", f"autobs {__version__}")])
def test_a_question_is_answered_without_torch(project, question, answer):
    done = project.run(sys.executable, "-X", "importtime", LAUNCH, question)
    assert answer in done.out
    assert not re.search(r"\| +(torch|rich|psutil)$", done.err, re.MULTILINE)


@pytest.mark.parametrize(("typed", "offered"), [("--mem", "--memory-limit"), ("--goal sa", "same-global")])
def test_bash_completes(project, typed, offered):
    lines = f"""
        eval "$(_AUTOBS_LAUNCH_COMPLETE=bash_source {LAUNCH})"
        COMP_WORDS=(autobs-launch train.py {typed}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
        _autobs_launch_completion {LAUNCH}; echo "${{COMPREPLY[@]}}"
    """
    assert project.run("bash", "-c", lines).out.strip() == offered


@pytest.mark.parametrize("into", [">log", "| cat >log"], ids=["a file", "a pipe"])
def test_a_report_on_stdout_joins_the_log(project, into):
    project.write("train.py", "")
    project.write("plan.json", STORED_PLAN.read_text())
    launch = f"{LAUNCH} train.py --nproc 2 --plan plan.json --dry-run --report /dev/stdout"
    project.run("sh", "-c", f"{{ echo before; {launch}; echo after; }} {into}")
    assert re.fullmatch(r"before\n<!doctype html>.*</html>\nafter\n", (project.root / "log").read_text(), re.DOTALL)
