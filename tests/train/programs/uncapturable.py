"""Prints the error of a failed capture, in a process of its own because CUDA may not recover from one."""

import torch

import autobs

model = torch.nn.Linear(2, 1).cuda()
predict = autobs.captured_eval(model, warmup_steps=1)(lambda x: model(x).item())
try:
    for _ in range(2):
        predict(torch.ones(2, device="cuda"))
except RuntimeError as error:
    print(error)
