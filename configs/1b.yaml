# 1.2B parameters on 210B tokens. Add train.precision=fp8 once `mdlm doctor` passes.
run:
  dir: runs/1b
data:
  path: data/llama3
  vocab_size: 128_257 # Llama 3's, and a mask token
  seq_len: 4096
  short_share: 0.01
model:
  layers: 16
  hidden: 2048
  heads: 16
  kv_heads: 4
  ffn_hidden: 8192
  qk_norm: true
  tie_embeddings: true
  rope_base: 500_000
train:
  steps: 100_000
  global_batch: 512
  micro_batch: 4
  precision: bf16
optimizer:
  lr: 6e-4
  schedule: wsd
  warmup_steps: 2000
cluster:
  nodes: 4
checkpoint:
  every: 500
  keep_last: 3
  keep_every: 10_000
eval:
  every: 1000
  samples: 4096
