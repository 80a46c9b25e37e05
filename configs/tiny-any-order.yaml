# The model of tiny.yaml, trained for any-order decoding on the same data and in about the same time.
extends: tiny.yaml
run:
  dir: runs/quickstart/any-order
objective:
  name: any_order
  block_size: [all, all, 8, 1] # validation uses the first
  prompt_share: 0.25
train:
  steps: 2400
  global_batch: 8
