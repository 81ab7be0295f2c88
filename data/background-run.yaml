# `factcurve run`: does text like the facts make the model forget them faster? Run background-select.yaml, then
# this, then this again with `--set corpus.path=runs/background/selections/far.jsonl --out runs/background-far`.
out: runs/background-near
seed: 0
model: {name: EleutherAI/pythia-14m, revision: step3000}
facts: {path: demo-facts.json}
corpus: {path: runs/background/selections/near.jsonl}
train: {steps: 224, batch_size: 4, seq_len: 128, lr: 3.0e-4, warm_moments: 16}
schedule:
  - {regime: duplicate, facts: 0-11, start: 12, every: 12, times: 2, stagger: 1}
  - {regime: control, facts: 12-23}
probe: {every: 4}
analysis: {window: 12}
