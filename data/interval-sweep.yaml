# How often must a fact appear to be learned? Three arms see a fact 4 times, at intervals from 10 to 90 steps.
#   factcurve run interval-sweep.yaml
#   factcurve threshold runs/interval-sweep --gain 0.5
out: runs/interval-sweep
seed: 0
model: {name: EleutherAI/pythia-14m}
facts: {path: demo-facts.json}
corpus: {source: model}
# The run lasts a whole interval past the slowest arm's last encounter, since its gain is read there.
train: {steps: 365, batch_size: 4, seq_len: 192, lr: 3.0e-5, warm_moments: 16}
schedule:
  - {name: every-10, regime: duplicate, facts: 0-5, start: 12, every: 10, times: 4, stagger: 1}
  - {name: every-30, regime: duplicate, facts: 6-11, start: 6, every: 30, times: 4, stagger: 1}
  - {name: every-90, regime: duplicate, facts: 12-17, start: 0, every: 90, times: 4, stagger: 1}
  - {regime: control, facts: 18-23}
analysis: {window: 10}  # no longer than the shortest interval, so that all arms are measured alike
