"""A recall implementation that is independent of both the package and its baselines."""

import numpy as np


def compute_recall(lists, ground_truth):
    """Returns the mean per-user recall of `lists` against the CSR matrix `ground_truth`.

    As in the paper, the mean includes users with no ground-truth items, whose recall is 0.
    """
    rows = np.split(ground_truth.indices, ground_truth.indptr[1:-1])
    return np.mean(
        [np.isin(row, top).sum() / max(len(row), 1) for top, row in zip(lists, rows, strict=True)]
    )


def compute_model_recall(model, ground_truth):
    """Returns the Recall@20 of a `Recommender` whose ids are matrix indices."""
    lists, frame = np.full((ground_truth.shape[0], 20), -1), model.recommend(k=20)
    lists[frame["user"], frame["rank"] - 1] = frame["item"]
    return compute_recall(lists, ground_truth)
