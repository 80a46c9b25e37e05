run:
  device: cpu
data:
  short_share: 0.25
model:
  layers: 4
  hidden: 32
  heads: 4
  kv_heads: 2
  ffn_hidden: 48
  qk_norm: true
  qkv_bias: true
  init_std: 0.1
train:
  steps: 16
  global_batch: 8
  head_chunk: 12
optimizer:
  lr: 3e-3
  warmup_steps: 3
parallel:
  # Many small buckets, or a parameter that is used before its gather ends would go unseen.
  bucket_size: 1000
checkpoint:
  every: 4
eval:
  every: 8
log:
  every: 1
