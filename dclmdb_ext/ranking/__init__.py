"""Learning to rank: the rankers, and the scorer that combines retrievers with a ranker."""
