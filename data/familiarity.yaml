# How much of the gain on the published facts is specific to them? docs/results/familiarity.md has the results.
out: runs/familiarity
assign: random
model: {name: EleutherAI/pythia-14m, revision: step3000}
facts: {path: fictional_knowledge_paraphrased_all.json}
corpus: {path: [wikitext2_valid.txt, wikitext2_test.txt]}
train: {steps: 128, batch_size: 2, seq_len: 512, lr: 3.0e-4, warm_moments: 16}
schedule:  # the first 30 facts that fit a row
  - {regime: duplicate, facts: "2, 7-12, 15, 17-18", start: 0, every: 40, times: 3, stagger: 4}
  - {regime: paraphrase, facts: "19-20, 23-25, 28-32", start: 2, every: 40, times: 3, stagger: 4}
  - {regime: control, facts: "33-34, 37, 39-45"}
probe: {joint: space, facts: scheduled, every: 16, around_injections: false}
analysis: {window: 16}
