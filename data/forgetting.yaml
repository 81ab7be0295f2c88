# `factcurve study forgetting`: small Pythia models finetuned on WikiText-2.
# docs/recipes.md says where to get the two files.
out: runs/forgetting
seed: 0
models: [{name: EleutherAI/pythia-14m}, {name: EleutherAI/pythia-31m}]
domain: {path: wikitext2_valid.txt}
validation: {path: wikitext2_test.txt}
pretraining: {source: model}
seq_len: 32
grid: {tokens: [512, 2048, 8192], p: [0, 0.01, 0.1], anchor: 300}
train: {batch_size: 4, lr: 3.0e-5, warmup_steps: 4}
spacing: even  # the runs are so short that chance would decide how many rows 1% is
held_out: {domain_tokens: 1024, pretraining_tokens: 4096}
search: {checks_per_epoch: 4, patience: 3, max_epochs: 8}
