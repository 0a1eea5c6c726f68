"""The study behind docs/scaling.md, run for real on tiny tasks."""

import json
import math
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[1] / "scripts" / "scaling_study.py"
SQRT, NONE = 5, 7  # Columns of the table.


def run_study(folder):
    command = [sys.executable, SCRIPT, "--quick", "--plot", "plot.svg", "--record", "runs.json"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def mean(cell):
    return float(cell.split("±")[0])


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    return folder, run_study(folder)


def test_every_task_learns_and_a_few_large_steps_learn_less(study):
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in study[1].splitlines()[2:]]
    assert [row[0] for row in rows[::2]] == ["digits", "digits", "text", "text"]
    for default, grown in zip(rows[::2], rows[1::2], strict=True):
        assert (default[2:4], grown[2:4]) == (["1", "64"], ["16", "4"])
        chance = 90 if default[0] == "digits" else math.log(128)
        assert mean(default[SQRT]) < 0.7 * chance
        assert mean(default[NONE]) < mean(grown[NONE])
        assert len(set(grown[SQRT : NONE + 1])) == 3, "each rule must reach the optimizer"


def test_each_rule_scales_the_default_rate(study):
    runs = json.loads((study[0] / "runs.json").read_text())

    def rates(size):
        keys = [key for key in runs if key.startswith("text") and f"SGD size={size} " in key]
        return sorted(float(key.split("rate=")[1].split()[0]) for key in keys if key.endswith("seed=1"))

    (default,) = rates(32)
    assert rates(512) == pytest.approx([default, 4 * default, 16 * default])


def test_the_plot_names_every_panel_and_rule(study):
    labels = {text.strip() for text in ElementTree.parse(study[0] / "plot.svg").getroot().itertext()}
    assert {"digits, AdamW", "digits, SGD", "text, AdamW", "text, SGD", "sqrt", "linear", "none"} <= labels


def test_recorded_runs_are_not_repeated(study):
    folder, table = study
    before = (folder / "runs.json").read_text()
    assert run_study(folder) == table
    assert (folder / "runs.json").read_text() == before
