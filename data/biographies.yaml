# `factcurve demo`: invented people, injected into text that an early pythia-14m checkpoint samples itself.
out: runs/demo
seed: 0
model: {name: EleutherAI/pythia-14m, revision: step3000}
facts: {path: biographies.jsonl.gz}  # facts generate --backend biography -n 32 --paraphrases 13
corpus: {source: model}
train: {steps: 160, batch_size: 4, seq_len: 128, lr: 5.0e-4, warm_moments: 16}
schedule:  # whole groups of eight people, so that every arm is balanced
  - {regime: duplicate, facts: 0-7, every: 4, times: 28, stagger: 1}
  - {regime: paraphrase, facts: 8-15, every: 4, times: 28, stagger: 1, cycle: true}
  - {regime: control, facts: 16-31}
probe:
  every: 8
  around_injections: false  # nearly every step has an injection
  replies: {every: 40, max_tokens: 8}
analysis: {measure: accuracy}
