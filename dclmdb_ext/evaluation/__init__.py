"""Ranking metrics, confidence intervals and model selection. Independent of any method."""
