# The quick start: a byte-level model that learns to spell in three minutes on two CPU cores.
run:
  dir: runs/quickstart/mdlm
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
train:
  steps: 2800
  global_batch: 16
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
