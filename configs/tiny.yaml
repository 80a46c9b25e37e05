# The quick start: a byte-level model that learns English in a few minutes on two CPU cores.
run:
  dir: runs/quickstart/mdlm
data:
  path: runs/quickstart/data
  short_share: 0.01
model:
  layers: 4
  hidden: 128
  heads: 4
  ffn_hidden: 384
  qk_norm: true
train:
  steps: 1000
  global_batch: 32
optimizer:
  lr: 3e-3
  schedule: wsd
  warmup_steps: 50
  decay_share: 0.4
  final_lr_share: 0.02
checkpoint:
  every: 500
eval:
  every: 500
