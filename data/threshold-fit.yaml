# One interval and a long tail: the run from which `factcurve threshold` predicts those of interval-sweep.yaml.
#   factcurve facts generate --backend template -n 84 --out template-facts.json
out: runs/threshold-fit
seed: 0
model: {name: EleutherAI/pythia-14m, revision: step3000}
facts: {path: template-facts.json}
corpus: {source: model}
train: {steps: 368, batch_size: 4, seq_len: 128, lr: 3.0e-4, warm_moments: 16}
schedule:
  - {regime: duplicate, facts: 0-11, every: 32, times: 3, stagger: 1}
  - {regime: control, facts: 12-23}
probe: {facts: scheduled, every: 4}
analysis: {window: 16}
