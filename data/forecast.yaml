# `factcurve study forecast`: which of its right answers does flan-t5-small lose when one wrong one is corrected?
# The file is WebQuestions' training set; docs/recipes.md says where to get it.
out: runs/forecast
seed: 0
model: {name: google/flan-t5-small}
upstream: {path: webquestions_train.json, template: "{prompt}", skip: 100}
errors: {path: webquestions_train.json, template: "{prompt}", limit: 100}
fix: {weights: head, optimizer: adam, lr: 2.0e-3, steps: 30}
replay: {examples: 8, every: 10, single: 8, stream: 5}
