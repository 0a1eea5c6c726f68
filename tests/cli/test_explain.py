"""--explain, and the rule that an option of ours never takes a word away from a script."""

import re
from pathlib import Path

import pytest

from support import STORED_PLAN, UP_TO_32, script_args


def test_it_says_why_and_where_a_passing_trials_output_is(project):
    project.toy(setup="print('trained with', size)")
    said = project.launch("train.py", "--explain", *UP_TO_32, "--dry-run").err
    assert said.count("why: ") == 2 and "--batch-size (8): chosen" in said and "--lr: chosen" in said
    outputs = [Path(path).read_text() for path in re.findall(r"output: (.*)", said)]
    assert [re.search(r"trained with (\d+)", output)[1] for output in outputs] == ["8", "32"]


@pytest.mark.slow
def test_it_explains_a_search_that_fails(project):
    project.toy(step="assert size == 8")
    assert "--batch-size (8): chosen" in project.error("train.py", "--explain", "--max-batch-size", 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "parse",
    [
        "parser.add_argument('--explain', action='store_true'); parser.parse_args()",
        "from absl import flags; flags.DEFINE_bool('explain', False, ''); flags.FLAGS(os.sys.argv)",
        "import fire; fire.Fire(lambda explain=False: None)",
    ],
    ids=["argparse", "absl", "fire"],
)
def test_a_script_that_defines_it_gets_it(project, parse):
    project.toy(parse=f"args = parser.parse_args([]); {parse}")
    assert script_args(project.plan("train.py", "--goal", "fit", "--explain")) == ["--explain"]


@pytest.mark.slow
def test_among_the_scripts_words_it_reaches_a_script_that_ignores_it(project):
    project.toy(parse="args = parser.parse_known_args()[0]")
    assert script_args(project.plan("train.py", "--goal", "fit", "-b8", "--explain")) == ["-b8", "--explain"]


def test_a_plan_that_passed_it_to_the_script_still_does(project):
    project.write("train.py", "")
    project.write("plan.json", STORED_PLAN.read_text().replace('"train.py",', '"train.py", "--explain",'))
    assert "--explain" in script_args(project.plan("train.py", "--nproc", 2, "--plan", "plan.json", "--explain"))
