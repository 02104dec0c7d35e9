"""The model file: its schema, its migrations, and the run directory around it."""
