"""The size of a sample in any form, and where to look for the largest."""

import dataclasses

import numpy
import pytest
import torch
from torch.utils.data import Subset

from autobs.probe.data import hints, scan, shapes

Pair = dataclasses.make_dataclass("Pair", ["tokens", "label"])
FORMS = {
    "a dataclass": lambda length: Pair(torch.ones(length), 1),
    "a list of ids": lambda length: {"ids": [7] * length},
    "a text": lambda length: ("word " * length, 0),
    "many crops": lambda length: [torch.ones(length)] * 9,
}


@pytest.mark.parametrize("form", FORMS)
def test_the_worst_batch_starts_with_the_longest_sample(tmp_path, form):
    dataset = [FORMS[form](90 if index == 123 else 20 + index % 5) for index in range(300)]
    shares = scan.scan(dataset, str(tmp_path / "scan"), 1, lambda: True)
    assert scan.vary_much(shares) and scan.worst_indices(shares, 4)[0] == 123
    assert shapes.content(dataset[123]) != shapes.content(dataset[0])


class Undecodable:
    def __init__(self, entries):
        self.entries = entries

    def __len__(self):
        return len(self.entries)


def test_the_largest_file_is_suspected_through_a_subset(tmp_path):
    for index in range(50):
        (tmp_path / f"{index}.wav").write_bytes(bytes(900 if index == 30 else 10))
    dataset = Undecodable([(str(tmp_path / f"{index}.wav"), index % 2) for index in range(50)])
    assert hints.likely_largest(Subset(dataset, range(20, 50)))[0] == 10


def test_the_longest_duration_is_suspected():
    assert hints.likely_largest(Undecodable(numpy.array([1.5, 9.0, 2.5])))[0] == 1


def test_a_shuffled_arrow_table_is_scanned_in_its_own_order(tmp_path):
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_dict({"ids": [[1] * length for length in range(1, 50)]}).shuffle(0)
    (worst,) = scan.worst_indices(scan.scan(dataset, str(tmp_path / "scan"), 1, lambda: True), 1)
    assert len(dataset[worst]["ids"]) == 49
