# Model size and pretraining stage, on biographies. Use it as replication-models.yaml says.
#   factcurve facts generate --backend biography -n 1064 --paraphrases 11 --no-mentors --seed 3 --out people.json
out: runs/models-people
assign: random
assign_block: 8
model: {name: EleutherAI/pythia-14m}
facts: {path: people.json}
corpus: {source: model, seed: 0}  # sampled once for all seeds
eval: {source: model, every: 1000, rows: 32}
train: {steps: 96, batch_size: 2, seq_len: 128, lr: 2.0e-5, warm_moments: 8}
schedule:
  - {regime: duplicate, facts: 0-23, every: 6, times: 12, stagger: 1}
  - {regime: control, facts: 24-47}
probe: {facts: scheduled, every: 96, around_injections: false}
analysis: {measure: margin}
