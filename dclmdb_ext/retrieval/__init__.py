"""Candidate generation, and the scorers that rank by a single source."""
