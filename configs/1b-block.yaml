# The 1B model as block diffusion. A sample has twice the rows.
extends: 1b.yaml
run:
  dir: runs/1b-block
objective:
  name: block
  block_size: 32
train:
  micro_batch: 2
