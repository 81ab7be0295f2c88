"""The three formats in which Chang et al. (2024) released their logs, and converting them to ours."""
