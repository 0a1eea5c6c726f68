"""The batches on which sizes are timed, and the room for samples that a scan did not measure."""

import random
import statistics

import pytest

from autobs.probe.data import scan
from autobs.probe.data.typical import short_sample, typical_indices


def lengths_of(seed, count):
    draw = random.Random(seed)
    return [round(draw.lognormvariate(5, 0.7)) + 1 for _ in range(count)]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("size", [1, 4, 32])
def test_typical_batches_cost_what_random_ones_do_on_average(seed, size):
    lengths, draw = lengths_of(seed, 500), random.Random(seed)
    batches, padding = typical_indices(tuple((length, index) for index, length in enumerate(lengths)), size, 4)
    longest = statistics.fmean(max(draw.choices(lengths, k=size)) for _ in range(5000))
    assert statistics.fmean(max(lengths[index] for index in batch) for batch in batches) == pytest.approx(longest, 0.08)
    assert padding == pytest.approx(1 - statistics.fmean(lengths) / longest, abs=0.04)


@pytest.mark.parametrize(
    ("lengths", "chosen"),
    [
        ([0, 3, 150, 250, *[2000] * 96], 250),
        ([0, 3, 100, 150, *[400] * 96], 150),
        (list(range(100)), 10),
        ([7], 7),
    ],
    ids=["a tenth of the median", "not tiny", "all are tiny", "one"],
)
def test_the_sample_for_cheap_batches_is_short_but_not_the_shortest(lengths, chosen):
    assert lengths[short_sample(tuple((length, index) for index, length in enumerate(lengths)))] == chosen


def growth_after(lengths, total):
    findings = scan.Findings()
    for index, length in enumerate(lengths):
        findings.add(index, length, {})
    return scan.unseen_growth([findings], total)


def test_samples_that_were_all_measured_or_are_cut_to_a_limit_need_no_room():
    assert growth_after(lengths_of(0, 1000), 1000) == 1
    assert growth_after([min(length, 256) for length in lengths_of(0, 1000)], 100_000) == 1


def test_the_room_usually_covers_the_largest_sample_of_the_rest():
    datasets = [lengths_of(seed, 20_000) for seed in range(30)]
    covered = [max(lengths[:2000]) * growth_after(lengths[:2000], len(lengths)) >= max(lengths) for lengths in datasets]
    assert sum(covered) >= 24  # This tail has no end, so no room covers all.
