# When does a new answer overtake the one that it replaces? docs/results/updates.md has the commands and results.
# The facts: facts generate --backend biography -n 64 --versions 2 --no-mentors --paraphrases 0
out: runs/update
seed: 0
model: {name: EleutherAI/pythia-14m, revision: step3000}
facts: {path: update-facts.jsonl.gz}  # fact 64 + i replaces fact i
corpus: {source: model}
train: {steps: 320, batch_size: 4, seq_len: 80, lr: 5.0e-4, warm_moments: 16, checkpoint_every: 320}
schedule:  # at most four passages a step, so none stands behind another in its row
  # Steps 0 to 103. The second arm is never replaced, and shows what is forgotten anyway.
  - {name: old, regime: duplicate, facts: 0-15, every: 8, times: 12, stagger: 1}
  - {name: unchanged, regime: duplicate, facts: 16-31, every: 8, times: 12, stagger: 1}
  # Steps 112 to 215. The second arm is new people, and shows what is learned with no old answer in the way.
  - {name: update, regime: duplicate, facts: 64-79, start: 112, every: 8, times: 12, stagger: 1}
  - {name: fresh, regime: duplicate, facts: 32-47, start: 112, every: 8, times: 12, stagger: 1}
  - {regime: control, facts: 48-63}
probe:
  facts: scheduled  # the other people's second versions are not used
  every: 8
  around_injections: false  # nearly every step has an injection
  replies: {every: 56, max_tokens: 4}
analysis: {measure: margin}
