# The schedule of Chang et al. 2024 (arXiv 2406.11813) on OLMo-1B, to compare with OLMo-7B at about 500B tokens.
# docs/guides/olmo.md says what to download.
out: runs/olmo-1b-step117850
model: {name: checkpoints/olmo-1b/step117850-unsharded}  # gives the tokenizer, AdamW and the learning rate
facts: {path: kaist-ai/fictional-knowledge}
corpus:
  path: dolma/olmo-1b  # a folder with the token files that the checkpoint's config.yaml lists
  start_step: 360000  # remove this line to go on where pretraining stood
train:
  steps: 2500
  batch_size: 2048
  micro_batch_size: 4
  seq_len: 2048
  precision: bf16
  checkpoint_every: 100  # each takes 12 bytes per parameter, 14 GB
engine: {name: deepspeed, zero_stage: 2}
schedule:
  - {regime: paraphrase, facts: 0-39, every: 100, times: 10}
  - {regime: duplicate, facts: 40-79, every: 100, times: 10}
  - {regime: once, facts: 80-119}
  - {regime: control, facts: 120-129}  # the paper leaves these unused
probe: {joint: space}  # as the authors scored
