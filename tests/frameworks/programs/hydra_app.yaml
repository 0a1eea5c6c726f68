data:
  batch_size: 8
  eval_batch_size: ${data.batch_size}
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.01
hydra:
  run:
    dir: outputs
  job:
    chdir: true
