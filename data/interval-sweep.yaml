# How often must a fact appear to be learned? Four arms see a fact 4 times, at intervals from 10 to 80 steps.
#   factcurve run interval-sweep.yaml
#   factcurve threshold runs/interval-sweep --gain 0.5
out: runs/interval-sweep
seed: 0
model: {name: EleutherAI/pythia-14m}
facts: {path: demo-facts.json}
corpus: {source: model}
# The run lasts a whole interval past the slowest arm's last encounter, since its gain is read there.
train: {steps: 345, batch_size: 4, seq_len: 192, lr: 3.0e-5, warm_moments: 16}
schedule:
  - {name: every-10, regime: duplicate, facts: 0-4, start: 0, every: 10, times: 4, stagger: 1}
  - {name: every-20, regime: duplicate, facts: 5-9, start: 5, every: 20, times: 4, stagger: 1}
  - {name: every-40, regime: duplicate, facts: 10-14, start: 15, every: 40, times: 4, stagger: 1}
  - {name: every-80, regime: duplicate, facts: 15-19, start: 20, every: 80, times: 4, stagger: 1}
  - {regime: control, facts: 20-23}
analysis: {window: 10}  # no longer than the shortest interval, so that all arms are measured alike
