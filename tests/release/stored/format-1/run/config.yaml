# Written by mdlm train, with every default filled in.
run:
  dir: run
  seed: 0
  device: cpu
data:
  path: text
  seq_len: 16
  vocab_size: null
  per_document: false
  short_share: 0.0
model:
  layers: 1
  hidden: 16
  heads: 2
  kv_heads: 2
  head_dim: 8
  ffn_hidden: 16
  qk_norm: true
  qkv_bias: false
  tie_embeddings: true
  rope_base: 10000.0
  norm_eps: 1.0e-05
  init_from: null
  init_std: 0.2
objective:
  name: mdlm
  estimator: exact_count
  max_weight: null
  normalize: tokens
  block_size: null
  prompt_share: 0.0
  ar_weight: 0.0
train:
  steps: 12
  global_batch: 4
  micro_batch: 4
  precision: fp32
  backend: auto
  compile: false
  recompute: none
  head_chunk: null
fp8:
  recipe: delayed
  amax_history: 1024
  attention: auto
optimizer:
  lr: 0.01
  beta1: 0.9
  beta2: 0.95
  eps: 1.0e-08
  weight_decay: 0.1
  clip: 1.0
  schedule: cosine
  warmup_steps: 2
  decay_share: 0.2
  final_lr_share: 0.1
parallel:
  tp: 1
  pp: 1
  dp: 1
  interleave: 1
  sequence: true
  overlap: true
  bucket_size: null
  timeout_minutes: 30
cluster:
  nodes: 1
  gpus_per_node: 8
checkpoint:
  every: 4
eval:
  every: 1000
  samples: null
log:
  every: 1
sample:
  order: null
  tokens_per_step: 1
  block_size: null
  temperature: 1.0
  ties: isolated
