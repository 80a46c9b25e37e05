#!/usr/bin/env bash
# Writes a new folder of stored/ with the code that `python` imports: bash record.sh NEW_FOLDER [--plain]
# Add one whenever a format's version rises, and never write an old one again.
# --plain leaves out what the first release lacked. Paths stay relative, so the files name no machine.
set -euo pipefail
mkdir "$1" && cd "$1"
mdlm() { python -m mdlm_megatron "$@"; }

python - <<'PYTHON'
import json, random

rng, words = random.Random(0), "the mask sees every other token of a naïve bound".split()
texts = [" ".join(rng.choices(words, k=rng.randint(1, 9))) + "." for _ in range(80)]
pairs = [{"prompt": f"{a}+{b}=", "completion": str(a + b)} for a in range(8) for b in range(6)]
for name, records in (("text", [{"text": text} for text in texts]), ("examples", pairs)):
    with open(f"{name}.jsonl", "w") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
PYTHON
cat >first.yaml <<'YAML'
run: {dir: run, device: cpu}
model: {layers: 1, hidden: 16, heads: 2, ffn_hidden: 16, qk_norm: true, tie_embeddings: true, init_std: 0.2}
train: {steps: 12, global_batch: 4}
optimizer: {lr: 1e-2, warmup_steps: 2}
checkpoint: {every: 4}
log: {every: 1}
YAML

options=(--tokenizer bytes --seq-len 16 --val-fraction 0.1)
if [[ ${2:-} == --plain ]]; then
  mdlm prepare text.jsonl --out text "${options[@]}"
  mdlm train first.yaml data.path=text
  rm examples.jsonl
else
  for part in 0/2 1/2; do mdlm prepare text.jsonl --out text "${options[@]}" --part $part; done
  mdlm prepare examples.jsonl --out examples "${options[@]}"
  mdlm train first.yaml 'data.mixture={text: 3, examples: 1}' objective.name=any_order parallel.tp=2
  mdlm export run/checkpoints/step-00000004 --out export
  mdlm sample run/checkpoints/step-00000004 --prompt 'the ' --length 8 --ignore-eos --out sample.jsonl
fi
rm -rf first.yaml run/history.jsonl run/stacks run/checkpoints/step-000000{08,12} # the history names the host
