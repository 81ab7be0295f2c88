# Regime and probe kind, on the published facts. docs/results/replication.md has the commands and results.
out: runs/published
assign: random
model: {name: EleutherAI/pythia-14m, revision: step3000}
facts: {path: fictional_knowledge_paraphrased_all.json}
corpus: {path: [wikitext2_valid.txt, wikitext2_test.txt]}
train: {steps: 312, batch_size: 1, seq_len: 512, lr: 3.0e-4, warm_moments: 8, checkpoint_every: 1000}
schedule:  # the first 36 facts that fit a row
  - {regime: duplicate, facts: "2, 7-12, 15, 17-20", start: 0, every: 36, times: 3, stagger: 3}
  - {regime: paraphrase, facts: "23-25, 28-34, 37, 39", start: 1, every: 36, times: 3, stagger: 3}
  - {regime: control, facts: "40-47, 49, 52, 54, 56"}
probe: {joint: space, facts: scheduled, every: 12, around_injections: false}
analysis: {window: 18, measure: specific}
