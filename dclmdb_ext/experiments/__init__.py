"""Experiments over many runs or a whole log: `compare`, `tune` and `analyze`."""
