"""The helpers on two real gloo ranks. One run of torchrun serves every test."""

import pytest
import torch

pytestmark = pytest.mark.xdist_group("ranks")  # One worker then starts the ranks for all of these.
needs_fsdp_on_cpu = pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="torch is too old")


@pytest.fixture(scope="module")
def ranks(run_program, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_program("two_gloo_ranks.py", folder, ranks=2)
    seen = [torch.load(folder / f"{rank}.pt") for rank in range(2)]
    return {case: (seen[0][case], seen[1][case]) for case in seen[0]}


@pytest.mark.parametrize(
    "case", ["forward", "backward", "bucket views", "unused parameters", "sparse gradients", "no_sync"]
)
def test_an_oom_on_one_rank_leaves_the_gradients_of_plain_ddp(ranks, case):
    assert [set(seen["pieces"]) for seen in ranks[case]] == [{1}, {3}]
    for seen in ranks[case]:
        torch.testing.assert_close(seen["got"], seen["expected"])
        assert seen["reductions"] == (3 if case == "no_sync" else 6)


@pytest.mark.parametrize(("case", "message"), [("never fits", "one sample at a time"), ("bug", "ZeroDivision")])
def test_a_lasting_failure_on_one_rank_raises_on_both_and_they_can_go_on(ranks, case, message):
    healthy, failing = ranks[case]
    assert "another rank" in healthy["error"]
    assert message in failing["error"]
    torch.testing.assert_close(healthy["next"], failing["next"])


def test_one_rank_splits_its_evaluation_alone(ranks):
    assert [seen["pieces"] for seen in ranks["evaluation"]] == [1, 3]
    for seen in ranks["evaluation"]:
        torch.testing.assert_close(seen["got"], seen["expected"])


@pytest.mark.parametrize("case", ["static graph", "SyncBatchNorm"])
def test_models_that_communicate_inside_a_pass_are_refused(ranks, case):
    assert all("--goal same-global" in error for error in ranks[case])


def test_a_rank_does_not_retry_alone(ranks):
    healthy, failing = ranks["retry"]
    assert healthy is None
    assert "rank 1 ran out of memory at batch size 128" in failing
    assert "autobs-launch" in failing
    assert all("autobs-launch --goal fastest" in error for error in ranks["fastest OOM"])


def test_ranks_agree_on_the_fastest_size_of_the_slowest(ranks):
    assert ranks["fastest"] == (4, 4)


@pytest.mark.parametrize("wrapper", ["DDP", pytest.param("FSDP", marks=needs_fsdp_on_cpu)])
def test_a_wrapped_model_trains_as_if_there_had_been_no_search(ranks, wrapper):
    for seen in ranks[f"search under {wrapper}"]:
        assert seen["got"] == pytest.approx(seen["expected"])


def test_the_dataset_is_shared_between_the_ranks(ranks):
    assert ranks["fastest sizes"] == ([10], [10])


def test_a_captured_step_keeps_the_ranks_in_step(ranks):
    first, second = ranks["captured"]
    assert first["losses"] != second["losses"]
    assert first["losses"][-1] < first["losses"][0]
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
