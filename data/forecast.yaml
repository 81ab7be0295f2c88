# `factcurve study forecast`: which of its right answers does flan-t5-small lose when one wrong one is corrected?
# `factcurve recipes . --fetch` downloads the questions, which are from WebQuestions' training set.
out: runs/forecast
seed: 0
model: {name: google/flan-t5-small}
upstream: {path: webquestions_train.json, template: "{prompt}"}  # the questions that it gets right
errors: {path: webquestions_train.json, template: "{prompt}"}  # and those that it gets wrong
near_misses: 80  # the errors closest to right, since a correction this gentle cannot fix the others
fix: {weights: head, optimizer: adam, lr: 2.0e-4, steps: 30}
replay:
  methods: [none, random, mir, threshold, fixed-logit, trainable-logit, representation, oracle]
  examples: 8
  every: 10
  single: 10
  stream: 4
