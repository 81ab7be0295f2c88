# `factcurve study memorize`: pythia-14m learns key-value facts, then fictional facts. Needs the `lora` extra.
out: runs/memorize
seed: 0
model: {name: EleutherAI/pythia-14m}
train: {batch_size: 16, lr: 4.0e-4, warmup_steps: 8, decay: linear}
stages:
  - {data: {source: key-value, count: 128}, epochs: 20}
  - {data: {source: facts, count: 64}, epochs: 12, lr: 2.0e-4}
mixing: {words: 25, text: {source: model}}  # the paper's rows have 50 words
probe: {facts: 16}
methods:
  - {name: none}
  - {name: non-factoid stage 2, stages: {2: {data: {source: arithmetic, count: 64}}}}
  - {name: replay 1%, stages: {2: {replay: 0.01}}}
  - {name: replay 5%, stages: {2: {replay: 0.05}}}
  - {name: replay 10%, stages: {2: {replay: 0.1}}}
  - {name: EWC 1e3, stages: {2: {ewc: 1.0e+3}}}
  - {name: EWC 1e5, stages: {2: {ewc: 1.0e+5}}}
  - {name: KL 0.1, stages: {2: {kl: 0.1}}}
  - {name: KL 1, stages: {2: {kl: 1}}}
  - name: LoRA
    stages: {1: {lora: {rank: 32}, lr: 3.0e-3, epochs: 40}, 2: {lora: {rank: 32}, lr: 1.5e-3}}
  - {name: REMIX words/none, stages: {1: {random_words: 1}}}
  - {name: REMIX none/text, stages: {2: {generic_text: 1}}}
  - {name: REMIX words/text, stages: {1: {random_words: 1}, 2: {generic_text: 1}}}
