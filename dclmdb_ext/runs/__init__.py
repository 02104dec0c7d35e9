"""The workflows of the `train` and `update` commands on a run directory."""
