# 170M parameters on 26B tokens, for ablations on one node. Its heads of 64 have no FP8 attention kernel.
run:
  dir: runs/170m
data:
  path: data/gpt2
  vocab_size: 50_258 # GPT-2's, and a mask token
  seq_len: 2048
  short_share: 0.01
model:
  layers: 12
  hidden: 768
  heads: 12
  ffn_hidden: 2304
  qk_norm: true
train:
  steps: 50_000
  global_batch: 256
  micro_batch: 32
  precision: bf16
optimizer:
  lr: 1e-3
  schedule: wsd
  warmup_steps: 2000
cluster:
  nodes: 1
checkpoint:
  every: 5000
  keep_last: 3
eval:
  every: 1000
  samples: 4096
