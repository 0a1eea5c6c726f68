"""autobs.plan, for sweep tools and notebooks."""

import json
import sys

import pytest

from support import STORED_PLAN

FROM_A_THREAD = """
    import concurrent.futures, json, pathlib, signal, sys
    import autobs

    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    words = [pathlib.Path("train.py"), "--max-batch-size", 32]
    plan = concurrent.futures.ThreadPoolExecutor().submit(autobs.plan, words).result()
    assert handlers == [signal.getsignal(number) for number in signal.valid_signals()] and "torch" not in sys.modules
    assert isinstance(plan, autobs.Plan) and all(hasattr(plan, key) for key in plan.to_dict())
    assert (plan.batch_size, plan.lr, plan.trials[0].outcome) == (32, 0.02, "fits")
    print(json.dumps(plan.to_dict()))
"""


def test_a_plan_from_a_thread_prints_and_launches_nothing(project):
    project.toy(end="open('launched', 'w')")
    done = project.run(sys.executable, project.write("sweep.py", FROM_A_THREAD))
    assert done.err == "" and json.loads(done.out)["command"][-2:] == ["--batch-size=32", "--lr=0.02"]
    assert project.files().keys() == {"train.py", "sweep.py"} and not project.scratch() and not project.processes()


def test_the_plan_is_the_one_that_json_prints(project):
    project.write("train.py", "")
    project.write("plan.json", STORED_PLAN.read_text())
    words = ["train.py", "--nproc", "2", "--plan", "plan.json"]
    code = f"import autobs, json; print(json.dumps(autobs.plan({words}, verbose=True).to_dict()))"
    done, printed = project.run(sys.executable, "-c", code), project.plan(*words)
    given = json.loads(done.out)
    assert given.pop("command")[1:] == printed.pop("command")[1:] and given == printed and "8 -> 32" in done.err


@pytest.mark.parametrize(
    ("words", "said"), [(["missing.py"], "there is no script"), (["--help"], "gives no plan"), ([], "no script")]
)
def test_an_error_is_of_the_public_class(words, said, tmp_path, monkeypatch):
    import autobs

    monkeypatch.chdir(tmp_path)
    with pytest.raises(autobs.LaunchError, match=said) as raised:
        autobs.plan(words)
    assert raised.value.hint
