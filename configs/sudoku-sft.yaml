# The supervised start of `make sudoku`: brief, so that it solves only some of the puzzles.
run:
  dir: runs/sudoku/sft
data:
  path: runs/sudoku/data
model:
  layers: 4
  hidden: 64
  heads: 4
  ffn_hidden: 128
  qk_norm: true
  rope_base: 30
  init_std: 0.08
objective:
  name: any_order
train:
  steps: 400
  global_batch: 32
optimizer:
  lr: 5e-3
  beta2: 0.99
  schedule: wsd
  warmup_steps: 30
eval:
  every: 200
sample:
  order: left_to_right # as in sudoku-grpo.yaml, so that the two are compared under one policy
