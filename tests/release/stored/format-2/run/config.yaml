# Written by mdlm train, with every default filled in.
run:
  dir: run
  seed: 0
  device: cpu
  branch_from: null
  skip_steps: 0
  roll_back: false
data:
  path: ''
  mixture:
    text: 3.0
    examples: 1.0
  seq_len: 16
  vocab_size: null
  per_document: false
  short_share: 0.0
  tokenizer: null
  mask_token: null
  eos_token: null
  val_path: null
  val_fraction: 0.0
  cache_dir: null
  cache_gb: 64.0
  prefetch_steps: 32
  download_retries: 6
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
  rope_factor: 1.0
  rope_original_length: 8192
  rope_low_turns: 1.0
  rope_high_turns: 4.0
  norm_eps: 1.0e-05
  init_from: null
  init_std: 0.2
objective:
  name: any_order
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
  decay_steps: null
  final_lr_share: 0.1
  max_non_finite: 3
  spike_factor: null
parallel:
  tp: 2
  pp: 1
  dp: 1
  interleave: 1
  sequence: true
  overlap: true
  bucket_size: null
  timeout_minutes: 30.0
cluster:
  nodes: 1
  gpus_per_node: 8
checkpoint:
  every: 4
  background: true
  keep_last: null
  keep_every: null
eval:
  every: 1000
  samples: null
log:
  every: 1
  sample_every: 1000
  sample_prompts:
  - ''
  - ''
  sample_length: 64
  peak_tflops: null
  profile_steps: []
wandb:
  project: null
  entity: null
  name: null
  mode: null
sample:
  order: null
  tokens_per_step: 1
  block_size: null
  temperature: 1.0
  ties: isolated
grpo:
  rewards: null
  accuracy: null
  length: 256
  group_size: 8
  updates: 1
  clip: 0.2
  beta: 0.0
  normalize: false
  prompt_key: prompt
  chat: false
  rollout_batch: null
  force: false
