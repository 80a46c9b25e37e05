# The model of tiny.yaml, trained for any-order decoding on the same data and in the same time.
run:
  dir: runs/quickstart/any-order
data:
  path: runs/quickstart/data
  short_share: 0.01
model:
  layers: 4
  hidden: 96
  heads: 4
  ffn_hidden: 192
  qk_norm: true
  rope_base: 100 # for 64 positions; most of the usual base's frequencies would never turn
  init_std: 0.05
objective:
  name: any_order
  block_size: [all, all, 8, 1] # validation uses the first
  prompt_share: 0.25
train:
  steps: 2400
  global_batch: 8
optimizer:
  lr: 3e-3
  beta2: 0.99
  schedule: wsd
  warmup_steps: 50
  decay_share: 0.7
  final_lr_share: 0.02
checkpoint:
  every: 1000
eval:
  every: 1000
