# The second stage of chat.yaml: tune on questions about the `tuned` arm, and ask about the `held out` one. After the run:
#   factcurve analyze runs/chat-tune --measure answered
out: runs/chat-tune
branch: {run: runs/chat, step: 120}
corpus: {path: chat-questions.jsonl.gz, repeat: true}  # 48 rows of `messages`, about facts 0-15 only
train: {steps: 156, lr: 1.0e-4}  # three passes
probe: {every: 12}
