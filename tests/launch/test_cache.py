"""With nothing changed, one trial confirms the last answer. Any change costs time, never correctness."""

import pytest

from support import UP_TO_32, outcomes

FROM_A_FILE = 'parser.add_argument("--batch-size", type=int, default=int(open("size.txt").read()))'
FROM_A_VARIABLE = 'parser.add_argument("--lr", type=float, default=float(os.environ.get("RATE", 0.01)))'


def but_for_trials(plan):
    return {key: value for key, value in plan.items() if key not in ("trials", "peak_bytes", "limit_bytes", "command")}


def test_an_unchanged_command_takes_one_trial_and_gets_the_same_plan(project):
    project.toy()
    cold = project.plan("train.py", *UP_TO_32)
    warm = project.plan("train.py", *UP_TO_32, env={"SLURM_TASK_PID": "7", "NEVER_READ": "1"})
    assert outcomes(warm) == [(32, "fits")]
    assert but_for_trials(warm) == but_for_trials(cold)


@pytest.mark.slow
def test_a_default_that_our_edit_would_hide_is_read_anew(project):
    project.toy(batch_option=FROM_A_FILE, lr_option=FROM_A_VARIABLE)
    project.write("size.txt", "8")
    assert project.plan("train.py", *UP_TO_32)["lr"] == 0.02
    project.write("size.txt", "2")
    assert project.plan("train.py", *UP_TO_32)["lr"] == 0.04
    assert project.plan("train.py", *UP_TO_32, env={"RATE": "0.1"})["lr"] == 0.4


@pytest.mark.slow
def test_more_data_starts_a_new_search(project):
    project.toy(dataset="dataset = list(torch.randn(16 * len(os.listdir('data')), 4))")
    project.write("data/first", "")
    assert project.plan("train.py", *UP_TO_32)["batch_size"] == 16
    project.write("data/second", "")
    plan = project.plan("train.py", *UP_TO_32)
    assert outcomes(plan) == [(8, "fits"), (32, "fits")]


@pytest.mark.slow
def test_a_variable_that_torch_reads_natively_starts_a_new_search(project):
    project.toy()
    project.plan("train.py", *UP_TO_32)
    plan = project.plan("train.py", *UP_TO_32, env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
    assert outcomes(plan)[0] == (8, "fits")


@pytest.mark.slow
def test_a_new_library_starts_a_new_search(project):
    project.toy()
    project.plan("train.py", "--goal", "fit")
    project.write("shelf-2.0.dist-info/METADATA", "")
    assert len(project.plan("train.py", "--goal", "fit")["trials"]) == 2
