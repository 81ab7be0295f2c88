"""How often a fact must appear to be learned: by the x-intercept, by a model, and by measurement."""
