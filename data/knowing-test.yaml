# The test of the model: other people, intervals and counts than in knowing-fit.yaml, in the same crowd.
# docs/results/threshold.md has the commands and results.
#   factcurve facts generate --backend biography -n 1800 --no-mentors --seed 4 --out crowd.json
out: runs/knowing-test
assign: random
assign_block: 8
model: {name: runs/primer}
facts: {path: crowd.json}
corpus: {path: [wikitext2_valid.txt, wikitext2_test.txt], start_row: 2200}
train: {steps: 1000, batch_size: 2, seq_len: 128, lr: 1.0e-3, warm_moments: 8, checkpoint_every: 2000}
schedule:  # each arm is spread over the whole run, with about as many passages per step as the fitted arm met
  - {name: crowd, regime: duplicate, facts: 960-1159, every: 11, times: 10, stagger: 5}
  - {name: 4-every-23, regime: duplicate, facts: 1160-1215, start: 53, every: 23, times: 4, stagger: 15}
  - {name: 4-every-71, regime: duplicate, facts: 1216-1271, start: 33, every: 71, times: 4, stagger: 11}
  - {name: 4-every-211, regime: duplicate, facts: 1272-1327, start: 12, every: 211, times: 4, stagger: 2}
  - {name: 8-every-19, regime: duplicate, facts: 1328-1359, start: 21, every: 19, times: 8, stagger: 24}
  - {name: 8-every-47, regime: duplicate, facts: 1360-1391, start: 43, every: 47, times: 8, stagger: 17}
  - {name: 8-every-113, regime: duplicate, facts: 1392-1423, start: 24, every: 113, times: 8, stagger: 2}
  - {regime: control, facts: 1424-1471}
probe: {facts: scheduled, every: 20, around_injections: false}
analysis: {window: 20, measure: margin}
