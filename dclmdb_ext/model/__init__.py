"""The interfaces that model components implement, and the embedding scorer."""
