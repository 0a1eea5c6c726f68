"""GPT-2 at 512 tokens."""

import torch
from loop import Workload, main
from transformers import GPT2Config, GPT2LMHeadModel

WORKLOAD = Workload(
    default_size=4,
    samples=4096,
    make_model=lambda: GPT2LMHeadModel(GPT2Config()),
    make_dataset=lambda samples: [{"input_ids": torch.ones(512, dtype=torch.long)}] * samples,
    loss=lambda model, batch: model(**batch, labels=batch["input_ids"]).loss,
)

if __name__ == "__main__":
    main(WORKLOAD)
