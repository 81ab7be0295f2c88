# `factcurve demo`: built-in facts, injected into text that pythia-14m samples itself.
out: runs/demo
seed: 0
model: {name: EleutherAI/pythia-14m}
facts: {path: demo-facts.json}
corpus: {source: model}
train: {steps: 200, batch_size: 4, seq_len: 192, lr: 3.0e-5, warm_moments: 16}
schedule:  # staggered, so that no batch is mostly facts
  - {regime: duplicate, facts: 0-5, start: 0, every: 30, times: 4, stagger: 1}
  - {regime: paraphrase, facts: 6-11, start: 6, every: 30, times: 4, stagger: 1}
  - {regime: once, facts: 12-17, start: 12, stagger: 1}
  - {regime: control, facts: 18-23}
analysis: {window: 20}
