# What tools/benchmark.py measures on a CPU: 51M parameters.
run:
  dir: runs/benchmark
data:
  path: none
  vocab_size: 50_258
  seq_len: 512
model:
  layers: 8
  hidden: 512
  heads: 8
  tie_embeddings: true
train:
  global_batch: 4
  micro_batch: 4
