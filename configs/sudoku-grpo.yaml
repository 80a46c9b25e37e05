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
  updates: 2
  normalize: true
sample:
  order: confidence
  temperature: 1
train:
  steps: 150
  global_batch: 16
optimizer:
  lr: 3e-4
  weight_decay: 0
  warmup_steps: 5
eval:
  every: 10
log:
  every: 5
  sample_every: 50
