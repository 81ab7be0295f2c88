# `factcurve run`: does text like the facts make the model forget them faster? Run background-select.yaml, then
# this, then this again with `--set corpus.path=runs/background/selections/far.jsonl --set out=runs/background-far`.
out: runs/background-near
seed: 0
model: {name: EleutherAI/pythia-14m}
facts: {path: demo-facts.json}
corpus: {path: runs/background/selections/near.jsonl}
train: {steps: 100, batch_size: 3, seq_len: 192, lr: 3.0e-5, warm_moments: 8}
schedule:
  - {regime: duplicate, facts: 0-9, start: 0, every: 10, times: 3, stagger: 1}
  - {regime: control, facts: 10-15}
probe: {facts: scheduled}
analysis: {window: 9}
