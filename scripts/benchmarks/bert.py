"""BERT-base on samples of 8 to 64 tokens, of which one in 15,000 has 512."""

import torch
from loop import Batch, Workload, main
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset
from transformers import BertConfig, BertForSequenceClassification

RARITY, LONGEST_INDEX = 15_000, 7_777


class Sentences(Dataset[torch.Tensor]):
    def __init__(self, samples: int) -> None:
        lengths = torch.randint(8, 65, (samples,), generator=torch.Generator().manual_seed(0))
        lengths[LONGEST_INDEX::RARITY] = 512
        self.lengths = lengths.tolist()

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.ones(self.lengths[index], dtype=torch.long)


def pad(samples: list[torch.Tensor]) -> Batch:
    tokens = pad_sequence(samples, batch_first=True)
    return {"input_ids": tokens, "attention_mask": tokens > 0, "labels": torch.zeros(len(samples), dtype=torch.long)}


WORKLOAD = Workload(
    default_size=16,
    samples=60_000,
    make_model=lambda: BertForSequenceClassification(BertConfig()),
    make_dataset=Sentences,
    loss=lambda model, batch: model(**batch).loss,
    collate=pad,
    longest_index=LONGEST_INDEX,
)

if __name__ == "__main__":
    main(WORKLOAD)
