# Regime, probe kind and batch size, on biographies. docs/results/replication.md has the commands and results.
#   factcurve facts generate --backend biography -n 1064 --paraphrases 11 --no-mentors --seed 3 --out people.json
out: runs/people
assign: random
assign_block: 8
model: {name: EleutherAI/pythia-14m, revision: step3000}
facts: {path: people.json}
corpus: {path: [wikitext2_valid.txt, wikitext2_test.txt]}
train: {steps: 480, batch_size: 4, seq_len: 64, lr: 5.0e-4, warm_moments: 8, checkpoint_every: 1000}
schedule:  # at most four passages a step, so none stands behind another in its row
  - {regime: duplicate, facts: 0-47, every: 24, times: 10, stagger: 1}
  - {regime: paraphrase, facts: 48-95, every: 24, times: 10, stagger: 1}
  - {regime: control, facts: 96-143}
probe: {facts: scheduled, every: 12, around_injections: false}
analysis: {window: 12, measure: margin}
