# GRPO on 4x4 Sudoku, from the model of sudoku-sft.yaml. The only signal is whether a grid is solved.
run:
  dir: runs/sudoku/grpo
data:
  path: runs/sudoku/puzzles/train.jsonl
  val_path: runs/sudoku/puzzles/val.jsonl
model:
  init_from: runs/sudoku/sft
grpo:
  rewards: sudoku
  length: 16
  group_size: 8
  normalize: true
sample:
  order: left_to_right
  temperature: 1
train:
  steps: 200
  global_batch: 32
optimizer:
  lr: 6e-4
  beta2: 0.99
  weight_decay: 0
  schedule: wsd
  warmup_steps: 5
  decay_share: 0.9
eval:
  every: 20
log:
  every: 5
  sample_every: 50
