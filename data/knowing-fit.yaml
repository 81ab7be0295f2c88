# The arm 'fitted' predicts knowing-test.yaml. The other arms keep the stream steady, and check the model's form.
# docs/results/threshold.md has the commands and results.
#   factcurve facts generate --backend biography -n 1800 --no-mentors --seed 4 --out crowd.json
out: runs/knowing-fit
assign: random
assign_block: 8
model: {name: runs/primer}
facts: {path: crowd.json}
corpus: {path: [wikitext2_valid.txt, wikitext2_test.txt], start_row: 2200}
train: {steps: 800, batch_size: 2, seq_len: 128, lr: 1.0e-3, warm_moments: 8, checkpoint_every: 2000}
schedule:  # the crowd and the late people keep the stream of passages as steady as the primer's
  - {name: crowd, regime: duplicate, facts: 440-591, every: 11, times: 10, stagger: 5}
  - {name: fitted, regime: duplicate, facts: 592-647, start: 43, every: 31, times: 6, stagger: 4}
  - {name: 6-every-13, regime: duplicate, facts: 648-679, start: 34, every: 13, times: 6, stagger: 21}
  - {name: 6-every-97, regime: duplicate, facts: 680-711, start: 42, every: 97, times: 6, stagger: 5}
  - {name: 3-every-31, regime: duplicate, facts: 712-751, start: 133, every: 31, times: 3, stagger: 14}
  - {name: 12-every-31, regime: duplicate, facts: 752-767, start: 303, every: 31, times: 12, stagger: 7}
  - {name: late, regime: duplicate, facts: 768-791, start: 607, every: 31, times: 6, stagger: 7}
  - {regime: control, facts: 792-831}
probe: {facts: scheduled, every: 16, around_injections: false}
analysis: {window: 16, measure: margin}
