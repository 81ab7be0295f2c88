# A steady stream of people, until the model learns them at a steady rate. The other knowing-* recipes start from it.
# docs/results/threshold.md has the commands and results.
#   factcurve facts generate --backend biography -n 1800 --no-mentors --seed 4 --out crowd.json
out: runs/primer
model: {name: EleutherAI/pythia-14m, revision: step3000}
facts: {path: crowd.json}
corpus: {path: [wikitext2_valid.txt, wikitext2_test.txt]}
train: {steps: 1100, batch_size: 2, seq_len: 128, lr: 1.0e-3, warm_moments: 8, checkpoint_every: 2000}
schedule:
  - {name: crowd, regime: duplicate, facts: 0-215, every: 11, times: 10, stagger: 5}
  - {name: others, regime: duplicate, facts: 216-431, start: 2, every: 31, times: 6, stagger: 5}
  - {regime: control, facts: 432-439}
probe: {facts: scheduled, every: 100, around_injections: false}
analysis: {window: 100, measure: margin}
