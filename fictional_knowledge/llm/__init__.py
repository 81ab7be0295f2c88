"""Writing facts with a language model behind an OpenAI-compatible API."""
