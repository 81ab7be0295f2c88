# Can a chat model be asked about what it read? This stage injects documents, and chat-tune.yaml goes on from it.
# docs/results/chat.md has the commands and results. The facts and the questions:
#   facts generate --backend biography -n 32 --no-mentors --paraphrases 17 --questions chat-questions.jsonl
out: runs/chat
seed: 0
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
facts: {path: chat-facts.jsonl.gz}  # the probes of the kind `asked` go through the chat template
corpus: {path: wikitext2_valid.txt}
train: {steps: 120, batch_size: 4, seq_len: 64, lr: 3.0e-4, warm_moments: 4, checkpoint_every: 120}
schedule:  # the two arms are taught alike, with at most four passages a step
  - {name: tuned, regime: paraphrase, facts: 0-15, every: 6, times: 18, stagger: 1}
  - {name: held out, regime: paraphrase, facts: 16-23, start: 4, every: 6, times: 18, stagger: 1}
  - {regime: control, facts: 24-31}
probe:
  every: 60
  around_injections: false
  replies: {every: 120, max_tokens: 8}
analysis: {measure: margin}
