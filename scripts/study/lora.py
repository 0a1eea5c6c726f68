"""A LoRA fine-tune of MiniLM with PEFT, which learns to tell the module that a piece of source code comes from."""

import argparse
import time

import corpus
import torch
from peft import LoraConfig, get_peft_model
from result import report
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, get_linear_schedule_with_warmup

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=2)
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--samples", type=int, default=6400)
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()
NAME, MODULES, TOKENS = "sentence-transformers/all-MiniLM-L6-v2", 16, 16

tokenizer = AutoTokenizer.from_pretrained(NAME)
pieces, labels = [], []
for label, text in enumerate(sorted(corpus.modules(), key=len)[-MODULES:]):
    ids = torch.tensor(tokenizer(text, verbose=False).input_ids).unfold(0, TOKENS, TOKENS)
    pieces.append(ids)
    labels += [label] * len(ids)
order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
pieces, labels = torch.cat(pieces)[order], torch.tensor(labels)[order]
training, held_out = TensorDataset(pieces[: args.samples], labels[: args.samples]), (pieces[-2048:], labels[-2048:])

torch.manual_seed(args.seed)
model = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=MODULES)
model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16, target_modules=["query", "value"]))
loader = DataLoader(training, args.batch_size, shuffle=True)
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], args.lr, fused=True)
total = args.epochs * len(loader)
scheduler = get_linear_schedule_with_warmup(optimizer, total // 10, total)

samples, steps, started = 0, 0, time.process_time()
model.train()
for _ in range(args.epochs):
    for inputs, targets in loader:
        optimizer.zero_grad()
        model(inputs, labels=targets).loss.backward()
        optimizer.step()
        scheduler.step()
        samples, steps = samples + len(inputs), steps + 1
seconds = time.process_time() - started

with torch.no_grad():
    report(model.eval()(held_out[0], labels=held_out[1]).loss.item(), samples, steps, seconds)
