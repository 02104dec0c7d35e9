"""The steps from data to a model: fit, select, refit, test, update and delete."""
