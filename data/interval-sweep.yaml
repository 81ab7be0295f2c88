# How often must a fact appear to be learned? Four arms see a fact 3 times, at intervals from 16 to 256 steps.
#   factcurve facts generate --backend template -n 84 --out template-facts.json
#   factcurve run interval-sweep.yaml
#   factcurve threshold runs/interval-sweep --measure logprob --gain 2
out: runs/interval-sweep
seed: 1
model: {name: EleutherAI/pythia-14m, revision: step3000}
facts: {path: template-facts.json}
corpus: {source: model}
# The run lasts a whole interval past the slowest arm's last encounter, since its gain is read there.
train: {steps: 784, batch_size: 4, seq_len: 128, lr: 3.0e-4, warm_moments: 16}
schedule:  # none of the facts of threshold-fit.yaml
  - {name: every-16, regime: duplicate, facts: 24-35, start: 36, every: 16, times: 3, stagger: 1}
  - {name: every-64, regime: duplicate, facts: 36-47, start: 24, every: 64, times: 3, stagger: 1}
  - {name: every-128, regime: duplicate, facts: 48-59, start: 12, every: 128, times: 3, stagger: 1}
  - {name: every-256, regime: duplicate, facts: 60-71, start: 0, every: 256, times: 3, stagger: 1}
  - {regime: control, facts: 72-83}
probe: {facts: scheduled, every: 8}
analysis: {window: 16}  # no longer than the shortest interval, so that all arms are measured alike
