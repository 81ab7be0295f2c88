# What do later people do to earlier ones? With --set schedule.2.start=300 the later people never come.
# Run knowing-primer.yaml first, then compare the two settings with --measure margin.
#   factcurve facts generate --backend biography -n 1800 --no-mentors --seed 4 --out crowd.json
out: runs/knowing-interference
assign: random
assign_block: 8
model: {name: runs/primer}
facts: {path: crowd.json}
corpus: {path: [wikitext2_valid.txt, wikitext2_test.txt], start_row: 2200}
train: {steps: 260, batch_size: 2, seq_len: 128, lr: 1.0e-3, warm_moments: 8, checkpoint_every: 2000}
schedule:
  - {name: early, regime: duplicate, facts: 832-863, start: 2, every: 13, times: 6, stagger: 1}
  - {name: crowd, regime: duplicate, facts: 864-871, start: 0, every: 9, times: 10, stagger: 2}
  - {name: later, regime: duplicate, facts: 872-927, start: 100, every: 5, times: 10, stagger: 3}
  - {regime: control, facts: 928-959}
probe: {facts: scheduled, every: 52, around_injections: false}
analysis: {window: 52, measure: margin}
