# Continues an autoregressive model as block diffusion. Prepare the data with --tokenizer HuggingFaceTB/SmolLM2-135M.
# Its 9 heads are in 3 groups, so parallel.tp is 1 or 3. docs/conversion.md has a short run on a CPU.
run:
  dir: runs/smollm2-block
data:
  path: data/smollm2
model:
  init_from: HuggingFaceTB/SmolLM2-135M
objective:
  name: block
  block_size: 16
  ar_weight: 0.5 # finished blocks are read causally, as the model already knows how to
  prompt_share: 0.1
train:
  steps: 10000
  global_batch: 256
optimizer:
  lr: 3e-4
  schedule: wsd
  warmup_steps: 200
  final_lr_share: 0.05
eval:
  every: 500
  samples: 1024
