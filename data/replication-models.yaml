# Model size and pretraining stage, on the published facts. Sweep it with other values of model.name or model.revision,
# and compare the sweeps. Give each model a train.lr at which its held-out loss rises about as much as the others'.
out: runs/models
assign: random
model: {name: EleutherAI/pythia-14m}
facts: {path: fictional_knowledge_paraphrased_all.json}
corpus: {source: model, seed: 0}  # sampled once for all seeds
eval: {source: model, every: 1000, rows: 8}
train: {steps: 72, batch_size: 1, seq_len: 512, lr: 2.0e-5, warm_moments: 8}
schedule:
  - {regime: duplicate, facts: "2, 7-12, 15, 17-18", every: 20, times: 3, stagger: 2}
  - {regime: control, facts: "19-20, 23-25, 28-32"}
probe: {joint: space, facts: scheduled, every: 72, around_injections: false}
analysis: {measure: specific}
