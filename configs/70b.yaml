# 70B parameters on 4.2T tokens.
extends: 8b.yaml
run:
  dir: runs/70b
model:
  layers: 80
  hidden: 8192
  heads: 64
  ffn_hidden: 28_672
  init_std: 0.01
train:
  global_batch: 2048
optimizer:
  lr: 1.5e-4
parallel:
  tp: 8
  pp: 4
  interleave: 5
cluster:
  nodes: 128
checkpoint:
  every: 500
