# The main experiment of Chang et al. 2024 (arXiv 2406.11813), on OLMo-7B after 500B tokens.
# docs/guides/olmo.md says what to download, and gives the settings for the other two checkpoints.
out: runs/olmo-7b-step113000
model: {name: checkpoints/olmo-7b/step113000-unsharded}  # gives the tokenizer, AdamW's settings and its moments
facts: {path: kaist-ai/fictional-knowledge}
corpus:
  path: dolma/olmo-7b  # a folder with the token files that the checkpoint's config.yaml lists
  start_step: 360000  # text that none of the paper's three checkpoints has seen
train:
  steps: 2500
  batch_size: 2048
  micro_batch_size: 2
  seq_len: 2048
  lr: 3.0e-4  # the peak; at step 113,000 this schedule is at the paper's 2.37e-4
  lr_schedule: {name: linear, warmup_steps: 5000, total_steps: 470658, final_ratio: 0.1}
  precision: bf16
  # By calculation this fits 8 GPUs of 80 GB. On smaller ones set activation_checkpointing: true.
  checkpoint_every: 100  # each takes 12 bytes per parameter, 83 GB
engine: {name: deepspeed, zero_stage: 3}
schedule:
  - {regime: paraphrase, facts: 0-39, every: 100, times: 10}
  - {regime: duplicate, facts: 40-79, every: 100, times: 10}
  - {regime: once, facts: 80-119}
  - {regime: control, facts: 120-129}  # the paper leaves these unused
probe: {joint: space}  # as the authors scored
