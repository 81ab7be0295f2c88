# Is a faded fact learned faster than a new one? docs/results/updates.md has the results. After the run:
#   factcurve analyze runs/relearn --measure margin --between 272,304
out: runs/relearn
seed: 0
model: {name: EleutherAI/pythia-14m, revision: step3000}
facts: {path: update-facts.jsonl.gz}  # only the first versions are used
corpus: {source: model}
train: {steps: 320, batch_size: 4, seq_len: 80, lr: 5.0e-4, warm_moments: 16, checkpoint_every: 320}
schedule:  # at most four passages a step, so none stands behind another in its row
  # Twelve copies in steps 0 to 103, a pause, and three more in steps 272 to 303.
  - name: retaught
    regime: duplicate
    facts: 0-15
    steps: [0, 8, 16, 24, 32, 40, 48, 56, 64, 72, 80, 88, 272, 280, 288]
    stagger: 1
  # Only the first teaching: what the facts would have been without the second.
  - {name: not retaught, regime: duplicate, facts: 16-31, every: 8, times: 12, stagger: 1}
  # Only the second. Relearning the format mimics savings, and these people gain from that too.
  - {name: fresh, regime: duplicate, facts: 32-47, start: 272, every: 8, times: 3, stagger: 1}
  - {regime: control, facts: 48-63}
probe:
  facts: scheduled
  every: 16
  around_injections: false
analysis: {measure: margin}
