"""Writing a run's rows to files, for a trainer that is not ours."""
