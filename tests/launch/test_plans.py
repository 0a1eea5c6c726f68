"""Plan files, and runs that resume."""

import json
import re
import sys

import pytest
import torch

from support import STORED_PLAN, UP_TO_32, script_args

LOCKED = ("train.py", "--nproc", 2, "--plan", "plan.json")
RESUMES = {
    "setup": """
        if os.path.exists("checkpoint"):
            optimizer.load_state_dict(torch.load("checkpoint"))
    """,
    "epoch_end": "torch.save(optimizer.state_dict(), 'checkpoint')",
}


@pytest.fixture
def stored(project):
    project.write("train.py", "raise SystemExit('a plan needs no trial')")
    return project.write("plan.json", STORED_PLAN.read_text())


@pytest.mark.slow
def test_a_plan_file_holds_what_json_prints(project):
    project.toy()
    plan = project.plan(*LOCKED, "--max-batch-size", 32)
    assert json.loads((project.root / "plan.json").read_text()) == plan
    assert project.files().keys() == {"train.py", "plan.json"}


def test_a_search_for_plugins_does_not_make_the_scripts_folder_its_data(project):
    project.toy(
        top="import importlib.metadata, sys", setup="sys.path_importer_cache.clear(); importlib.metadata.entry_points()"
    )
    call = ("train.py", "--plan", "plan.json", "--goal", "fit", "--dry-run")
    assert "trial 1" in project.launch(*call).err
    assert "with no trial" in project.launch(*call).err


def test_the_command_is_rebuilt_from_what_was_typed(project, stored):
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"command": ["rm", "-r", "."], "later": "key"}))
    plan = project.plan(*LOCKED, "--", "--epochs", 5, "-b", 8)
    assert script_args(plan) == ["--epochs", "5", "-b", "32", "--lr=0.02"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_as_windows_saves_it(project, stored, encoding):
    stored.write_text(stored.read_text(), encoding=encoding, newline="\r\n")
    assert project.plan(*LOCKED)["batch_size"] == 32


@pytest.mark.cold
def test_what_a_plan_overrides_is_said(project, stored):
    assert "to search again" not in project.launch(*LOCKED, "--dry-run").err
    project.write("other.py", "")
    project.write("autobs.toml", 'lr-scaling = "none"\nmemory-limit = "100m"\nnproc = 4')
    said = project.launch("other.py", *LOCKED[1:], "--dry-run").err
    assert "autobs.toml sets --lr-scaling, --memory-limit\n" in said
    assert all(
        doubt in said for doubt in ("made for train.py", "needs 260 MiB", "by 2, which is not what --lr-scaling none")
    )


@pytest.mark.parametrize(("path", "said"), [("train.py", "which is not a report"), ("plan.json", "both name")])
def test_a_report_replaces_no_other_file(project, stored, path, said):
    before = project.files()
    assert said in project.error(*LOCKED, "--report", path, status=2)
    assert project.files() == before


def test_a_plan_as_other_programs_write_it(project, stored):
    clean, text = project.plan(*LOCKED), stored.read_text()
    stored.write_text(text.replace(": 32", ': "32"').replace(": 8,", ": 8.0,").replace("world_size", "World-Size"))
    assert project.plan(*LOCKED) == clean
    stored.write_text(text.replace("world_size", "wrold_size"))
    assert "world_size is missing; is wrold_size a misspelling" in project.error(*LOCKED, status=2)


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["--max-batch-size", 16], "batch size 32, which"),
        (["--goal", "same-global"], "a global batch of 64, but this launch's goal keeps the script's own, 16"),
        (["--global-batch-size", 128], "a global batch of 64, not 128"),
        (["--", "--warmup-lr", 1], "a command without --warmup-lr, but it is now 1"),
        (["--nproc", 4], "a world size of 2, not 4"),
        (["--", "--batch-size", 16], "--batch-size 8, but it is now 16"),
    ],
)
def test_a_plan_for_another_job_is_refused(project, stored, args, said):
    assert said in project.error(*LOCKED, *args, status=2)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ("", "is damaged"),
        ("[" * 100_000, "is damaged"),
        (" " * 2**21, "is larger than"),
        ({"version": 2}, "has version 2"),
        ({"batch_size": "many"}, "batch_size must be a whole number"),
        ({"batch_size": 10**20}, "batch_size cannot be"),
        ({"default_grad_accum": 0}, "default_grad_accum cannot be 0"),
        ({"batch_size": 64}, "disagrees"),
        ({"peak_bytes": 10**400}, "peak_bytes must be smaller"),
        ({"edits": []}, "disagrees"),
        ({"edits": json.loads(STORED_PLAN.read_text())["edits"][:1]}, "disagrees"),
        ({"edits": json.loads(STORED_PLAN.read_text())["edits"][1:]}, "disagrees"),
        ({"edits": [], "command": [], "reads_batch_size": False}, "disagrees"),
        ({"env": {"LD_PRELOAD": "evil.so"}}, "disagrees"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_damaged_plan_is_refused_and_left(project, stored, change, said):
    text = change if isinstance(change, str) else json.dumps(json.loads(stored.read_text()) | change)
    stored.write_text(text)
    error = project.error(*LOCKED, status=2)
    assert said in error and "plan.json" in error
    assert said == "disagrees" or "if autobs wrote that file, delete it" in error  # It may be no plan at all.
    assert stored.read_text() == text


@pytest.mark.slow
def test_a_resume_keeps_the_last_plan_launched(project):
    project.toy(**RESUMES)
    (first,) = project.launch("train.py", "--max-batch-size", 32).runs
    plan = project.plan("train.py", "--no-cache")
    assert (plan["batch_size"], plan["lr"], len(plan["trials"])) == (32, first["rates"][0], 2)
    assert "ADAPTIVE_BS_FOR_DIST=N" in project.error("train.py", "--", "--epochs", 2)
    assert project.plan("train.py", "--", "--epochs", 2, env={"ADAPTIVE_BS_FOR_DIST": "32"})["lr"] == 0.02


@pytest.mark.slow
def test_a_plan_knows_a_template_that_it_leaves_at_its_default(project):
    project.toy(settings="size, lr = args.batch_size, args.lr * args.batch_size / 8")
    call = ("train.py", "--plan", "plan.json", "--max-batch-size", 32, "--default-lr", 0.1, "--")
    for _ in range(2):
        assert script_args(project.plan(*call, "--lr={lr}")) == ["--lr=0.1", "--batch-size=32"]
    assert "a command with the placeholder {lr}" in project.error(*call, status=2)


@pytest.mark.slow
def test_a_plan_notices_a_new_default_and_survives_other_edits(project):
    call = ("train.py", "--plan", "plan.json", "--max-batch-size", 32)
    project.toy()
    project.plan(*call)
    assert "with no trial" in project.launch(*call, "--dry-run").err
    project.toy(setup="network.bias.data.zero_()")
    assert "trials check it" in project.launch(*call, "--dry-run").err
    project.toy(lr_option="parser.add_argument('--lr', type=float, default=0.0001)")
    assert "--lr was 0.01 and is now 0.0001" in project.error(*call, status=2)
    project.toy(settings="size, lr = 8, args.lr")
    assert "the plan's batch size is 32, but the script uses 8" in project.error(*call, status=2)


@pytest.mark.slow
def test_a_plan_notices_another_config(project):
    parse = """
        parser.add_argument("--config")
        parser.set_defaults(**json.load(open(parser.parse_args().config)))
        args = parser.parse_args()
    """
    project.toy(parse=parse)
    project.write("a.json", '{"lr": 0.01}')
    project.write("b.json", '{"lr": 0.5}')
    call = ("train.py", "--plan", "plan.json", "--max-batch-size", 32, "--", "--config")
    project.plan(*call, "a.json")
    assert "--lr was 0.01 and is now 0.5" in project.error(*call, "b.json", status=2)
    project.write("a.json", '{"lr": 0.03}')
    assert "is now 0.03" in project.error(*call, "a.json", status=2)


@pytest.mark.slow
def test_a_plan_notices_less_data(project):
    project.toy(
        dataset="dataset = list(torch.load('data.pt'))", loader="loader = DataLoader(dataset, size, drop_last=True)"
    )
    call = ("train.py", "--plan", "plan.json", "--max-batch-size", 32)
    torch.save(torch.ones(640, 4), project.root / "data.pt")
    project.plan(*call)
    torch.save(torch.ones(24, 4), project.root / "data.pt")
    assert "data.pt changed since" in (error := project.error(*call, status=2))
    assert "the dataset had 640 samples and now has 24" in error
    torch.save(torch.ones(6400, 4), project.root / "data.pt")
    assert project.plan(*call)["dataset_size"] == 6400


@pytest.mark.slow
def test_a_plan_notices_only_the_variables_that_the_script_reads(project):
    project.toy(lr_option="parser.add_argument('--lr', type=float, default=float(os.environ.get('RATE', 0.01)))")
    call = ("train.py", "--plan", "plan.json", "--max-batch-size", 32, "--dry-run")
    project.launch(*call)
    assert "with no trial" in project.launch(*call, env={"NEVER_READ": "1"}).err
    assert "the environment variable RATE changed since the plan" in project.error(*call, env={"RATE": "0.5"}, status=2)


@pytest.mark.slow
def test_a_plan_holds_no_trace_of_the_password_in_a_url(project):
    project.toy(setup="os.environ['DATA_URL']")
    call = ("train.py", "--plan", "plan.json", "--goal", "fit", "--dry-run")
    project.launch(*call, env={"DATA_URL": "postgresql://reader:first@localhost/images"})
    assert "with no trial" in project.launch(*call, env={"DATA_URL": "postgresql://reader:p@ss@localhost/images"}).err
    other = {"DATA_URL": "postgresql://reader:first@localhost/texts"}
    assert "because the environment variable DATA_URL changed" in project.launch(*call, env=other).err


@pytest.mark.slow
def test_a_resume_that_no_longer_fits_holds_its_global_batch_or_stops(project):
    tighter = "os.path.exists('tight') and size > 20 and run_out_of_memory()"
    accumulates = {
        "options": "parser.add_argument('--grad-accum', type=int, default=1)",
        "settings": "size, lr, accum = args.batch_size, args.lr, args.grad_accum",
    }
    project.toy(**RESUMES, step=tighter)
    project.toy("other.py", **RESUMES, step=tighter, **accumulates)
    project.launch("other.py", "--max-batch-size", 32)
    (project.root / "checkpoint").unlink()
    project.launch("train.py", "--max-batch-size", 32)
    project.write("tight", "")
    assert "batch size 32, which no longer fits" in project.error("train.py")
    (run,) = project.launch("other.py").runs
    assert (run["size"], run["accum"], run["rates"]) == (16, 2, [0.02])


@pytest.mark.slow
def test_a_resume_with_a_stateless_optimizer(project):
    project.toy(**RESUMES, optimizer="optimizer = torch.optim.SGD(model.parameters(), lr)")
    project.launch("train.py", "--max-batch-size", 16)
    assert project.launch("train.py", "--max-batch-size", 32).runs[0]["size"] == 16


@pytest.mark.slow
@pytest.mark.parametrize(
    ("top", "save", "load"),
    [
        ("", "torch.save(weights, 'last')", "network.load_state_dict(torch.load('last'))"),
        ("import safetensors.torch as st", "st.save_file(weights, 'last')", "st.load_model(network, 'last')"),
        (
            "import torch.distributed.checkpoint as dcp",
            "dcp.save(weights, checkpoint_id='last')",
            "dcp.load(weights, checkpoint_id='last')",
        ),
    ],
    ids=["torch", "safetensors", "sharded"],
)
def test_a_resume_from_weights_alone_keeps_the_size(project, top, save, load):
    setup = f"""
        weights = network.state_dict()
        if os.path.exists("last"):
            {load}
    """
    project.toy(top=top, setup=setup, epoch_end=save)
    project.launch("train.py", "--max-batch-size", 16)
    done = project.launch("train.py", "--max-batch-size", 32, "--dry-run")
    assert "--batch-size=16" in done.command
    project.run("sh", "-c", re.search(r"and launch again: +(.*)", done.err)[1])
    assert project.plan("train.py", "--max-batch-size", 32)["batch_size"] == 32


@pytest.mark.slow
def test_pretrained_weights_and_an_edited_script_are_no_resume(project):
    project.run(sys.executable, "-c", "import torch; torch.save(torch.nn.Linear(4, 1).state_dict(), 'pretrained')")
    project.toy(setup="network.load_state_dict(torch.load('pretrained'))")
    project.launch("train.py", "--max-batch-size", 16)
    project.toy(setup="network.load_state_dict(torch.load('pretrained'))  # Edited.")
    assert project.plan("train.py", "--max-batch-size", 32)["batch_size"] == 32


@pytest.mark.slow
def test_options_after_the_script_work_again_with_their_plan(plain):
    plain.toy()
    line = ("train.py", "--default-total-steps", 128, "--plan", "p.json", "--dry-run")
    assert plain.launch(*line).command == plain.launch(*line).command


def test_a_plan_for_a_script_or_another_pinned_size_is_refused(project, stored):
    assert "a script under torchrun" in project.error("--plan", "plan.json", "true", status=2)
    assert "FOR_DIST asks for 16" in project.error(*LOCKED, env={"ADAPTIVE_BS_FOR_DIST": "16"}, status=2)


@pytest.mark.slow
def test_a_plan_that_an_edit_has_broken_at_its_own_size_is_refused(project):
    call = ("train.py", "--plan", "plan.json", "--max-batch-size", 32)
    project.toy()
    project.plan(*call)
    for slots, said in (
        ({"step": "size > 16 and run_out_of_memory()"}, "batch size 32 no longer fits"),
        ({"setup": "size > 16 and exit()"}, "the script takes no step"),
        ({"settings": "size, lr = args.batch_size, 0.01"}, "learning rate is 0.02, but the script uses 0.01"),
        ({"setup": "accum = size // 8"}, "accumulation is 1, but the script uses 4"),
    ):
        project.toy(**slots)
        assert said in project.error(*call, status=2)


@pytest.mark.slow
def test_a_requeued_job_goes_on_with_its_numbers_after_an_edit(project):
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_END_TIME": "9999999999"}
    call, again = ("train.py", "--max-batch-size", 32), job | {"SLURM_RESTART_COUNT": "1"}
    project.toy()
    assert "no record of its batch size" in project.launch(*call, env=again).err
    project.toy(lr_option="parser.add_argument('--lr', type=float, default=0.5)")
    done = project.launch(*call, env=again)
    assert (done.runs[0]["size"], done.runs[0]["rates"]) == (32, [0.02]) and "keeps the settings" in done.err
    project.toy(settings="size, lr = args.batch_size, 0.03")
    assert [project.plan(*call, env=again)[key] for key in ("batch_size", "lr")] == [32, 0.03]


@pytest.mark.slow
def test_loaded_weights_with_new_defaults_are_a_new_run(project):
    slots = {
        "setup": """
            if os.path.exists("last"):
                network.load_state_dict(torch.load("last"))
        """,
        "epoch_end": "torch.save(network.state_dict(), 'last')",
    }
    project.toy(**slots)
    project.launch("train.py", "--max-batch-size", 16)
    project.toy(**slots, lr_option="parser.add_argument('--lr', type=float, default=0.5)")
    done = project.launch("train.py", "--max-batch-size", 32, "--dry-run")
    assert "counts as a new run" in done.err and done.command.endswith("--batch-size=32 --lr=1.0")


@pytest.mark.slow
def test_a_cached_search_gives_way_to_a_resume_and_a_pin_states_the_checkpoints_rate(project):
    project.toy(**RESUMES)
    project.launch("train.py", "--max-batch-size", 32)
    assert "resumes from a checkpoint" in project.launch("train.py", "--max-batch-size", 32, "--dry-run").err
    pinned = project.plan("train.py", env={"ADAPTIVE_BS_FOR_DIST": "16"})
    assert (pinned["lr"], pinned["lr_rule"]) == (0.02, "from the checkpoint")


@pytest.mark.slow
def test_a_plan_is_refused_for_a_run_that_has_become_too_short(plain):
    plain.toy()
    plain.plan("train.py", "--goal=largest", "--scale-schedule", *UP_TO_32, "--plan=plan.json", "--", "--epochs", 100)
    call = ("train.py", "--plan", "plan.json", "--dry-run", "--", "--epochs")
    assert "with no trial" in plain.launch(*call, 200).err
    assert "--batch-size=32" in plain.launch(*call, 70).command
    assert "had 12,800 steps and now has 256, too few" in plain.error(*call, 2, status=2)


@pytest.mark.slow
def test_a_plan_is_refused_once_the_script_scales_its_own_learning_rate(project):
    warm_up = "optimizer.param_groups[0]['lr'] = lr * (seen.update(n=seen.get('n', 0) + 1) or seen['n']) / 5000"
    call = ("train.py", "--plan", "plan.json", *UP_TO_32, "--", "--epochs", 100)
    project.toy(step=warm_up)
    project.plan(*call)
    project.toy(step=f"{warm_up}  # An edit.")
    project.plan(*call)
    project.toy(step=f"{warm_up} * size / 8")
    assert "now scales its learning rate" in project.error(*call, status=2)


@pytest.mark.slow
def test_a_plan_gets_a_trial_where_the_memory_is_less_than_its_peak(project):
    project.toy(setup="ballast = torch.ones(size * 2**21)")
    call = ("train.py", "--plan", "plan.json", *UP_TO_32, "--dry-run")
    peak = project.plan(*call)["peak_bytes"]
    job = {"SLURM_JOB_ID": "7", "SLURM_MEM_PER_NODE": str(peak // 2**20)}
    assert "batch size 32 of the plan plan.json does not fit here" in project.error(*call, env=job, status=2)
    assert "with no trial" in project.launch(*call, env=job | {"SLURM_MEM_PER_NODE": "4000"}).err


@pytest.mark.gpu
def test_a_plan_for_a_larger_gpu_gets_a_trial(project):
    project.toy()
    call = ("train.py", "--nproc", 1, "--plan", "plan.json", "--goal", "fit", "--dry-run")
    project.env["CUDA_VISIBLE_DEVICES"] = "0"
    made_elsewhere = project.plan(*call) | {"device": "a larger GPU", "peak_bytes": 2**40, "limit_bytes": 2**41}
    project.write("plan.json", json.dumps(made_elsewhere))
    assert "checks that it fits in memory, since it needs" in project.launch(*call).err
