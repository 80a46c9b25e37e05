# The 1B model, for exact cached decoding and one-pass scoring. A sample has twice the rows.
extends: 1b.yaml
run:
  dir: runs/1b-any-order
objective:
  name: any_order
  # Decoding, infilling and left-to-right scoring. Validation and `mdlm sample` use the first.
  block_size: [32, all, 1]
  prompt_share: 0.25
train:
  micro_batch: 2
