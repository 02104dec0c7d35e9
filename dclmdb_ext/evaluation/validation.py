"""The validation score of a scorer, and the selection of its popularity dial."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dclmdb_ext.evaluation.evaluator import Evaluator, sample_users
from dclmdb_ext.evaluation.metrics import ACCURACY_METRICS, Hits, find_ranks
from dclmdb_ext.evaluation.search import GridSearch, Trial, run_search
from dclmdb_ext.model.base_scorer import BaseScorer, Dial
from dclmdb_ext.model.vector_index import SearchBackend

# The grids are ordered by distance from 0, because the earliest candidate wins a tie.
_COARSE_GAMMAS = (0.0, -0.4, 0.4, -0.8, 0.8, -1.2, 1.2, -1.6)
_MEDIUM_STEPS = (0.0, -0.2, 0.2)
_FINE_STEPS = (0.0, -0.1, 0.1, -0.2, 0.2)
# This many users suffice, because coarse grid scores differ by far more than the sampling error.
_MAX_COARSE_USERS = 4096
# The validation score is the geometric mean of the goal's metrics.
_GOAL_METRICS = {
    "logged": ["recall"],
    "balanced": ["balanced_recall"],
    "both": ["recall", "balanced_recall"],
    "cheap": ["ndcg"],
    "safe": ["recall"],
}
_NEAR_POPULAR_DIAL = Dial(-3.0)
_MAX_NDCG_LOSS = 0.01  # the relative loss that goal="cheap" accepts for a higher dial


class _DialResult(NamedTuple):
    user_values: np.ndarray  # the goal's metrics, with shape [metrics, users]
    item_ndcg: np.ndarray  # the sum of each item's NDCG terms, with shape [items]


class Validator:
    """Scores a model on a sample of known users, at a fixed dial or at its best one.

    Attributes:
        unspent: The validation users whose validation data the model has not trained on.
        users: The sample of `unspent` that is scored.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        max_users: int,
        goal: str,
        dial: Dial | None,
        excluded_users: np.ndarray | None = None,
    ) -> None:
        """Samples the users to score.

        Args:
            evaluator: The evaluator of the validation data.
            max_users: The size of the sample.
            goal: The selection criterion; see the setting of that name.
            dial: A fixed dial, or None to search for the best one.
            excluded_users: Users whose validation data the model has trained on.
        """
        self._evaluator, self._goal, self._fixed_dial = evaluator, goal, dial
        self.eligible_users = evaluator.users
        if excluded_users is not None:
            self.eligible_users = np.setdiff1d(evaluator.users, excluded_users)
        known_users = self.eligible_users[evaluator.is_known[self.eligible_users]]
        self._group = group = evaluator.process_group
        users = known_users if group.is_true_on_any(len(known_users)) else self.eligible_users
        self.users = sample_users(users, max_users, group)
        # A list that covers most of a small catalogue would have the same recall at every dial.
        self._k = int(np.clip(np.count_nonzero(evaluator.popularity) // 4, 1, 20))

    def __call__(self, scorer: BaseScorer) -> float:
        """Returns the validation score during training, from a reduced search over the dial."""
        return self._search_dial(scorer, _MEDIUM_STEPS, (1.0,)).score

    def select_dial(self, scorer: BaseScorer, offsets: Sequence[float] = (1.0,)) -> Trial[Dial]:
        """Selects the dial by a coarse and then a fine grid search.

        Args:
            scorer: The trained scorer.
            offsets: The values of c to try in the penalty gamma * log(popularity + c).

        Returns:
            The dial and its validation score.
        """
        return self._search_dial(scorer, _FINE_STEPS, offsets)

    def _search_dial(
        self, scorer: BaseScorer, steps: Sequence[float], offsets: Sequence[float]
    ) -> Trial[Dial]:
        backend = self._evaluator.create_backend()
        if self._fixed_dial:
            return self._search_grid(scorer, backend, self.users, [self._fixed_dial])
        coarse_grid = [Dial(gamma) for gamma in _COARSE_GAMMAS]
        coarse_users = sample_users(self.users, _MAX_COARSE_USERS, self._group)
        center = self._search_grid(scorer, backend, coarse_users, coarse_grid).candidate.gamma
        grid = [Dial(round(center + step, 2), offset) for offset in offsets for step in steps]
        if self._goal == "cheap":  # the NDCG loss is relative to the best dial, which may be lower
            lower_dials = [dial for dial in coarse_grid if dial.gamma < center or dial.gamma == 0]
            grid = list(dict.fromkeys(lower_dials + grid))
        if self._goal == "safe":
            grid = [_NEAR_POPULAR_DIAL, *grid]
        return self._search_grid(scorer, backend, self.users, grid)

    def _search_grid(
        self, scorer: BaseScorer, backend: SearchBackend, users: np.ndarray, dials: Sequence[Dial]
    ) -> Trial[Dial]:
        evaluator, metric_names = self._evaluator, _GOAL_METRICS[self._goal]
        ground_truth = evaluator.ground_truth.take_users(users)
        # One pass over the items ranks them at every dial.
        all_lists = evaluator.rank_items(scorer, backend, users, dials, self._k)
        results: dict[Dial, _DialResult] = {}

        def compute_score(dial: Dial) -> float:
            ranks = find_ranks(all_lists[dials.index(dial)], ground_truth)
            hits = Hits(ranks, ground_truth, self._k, evaluator.item_weights)
            values = np.array([ACCURACY_METRICS[name](hits) for name in metric_names])
            item_ndcg = np.bincount(
                hits.items, hits.compute_ndcg_terms(), len(evaluator.popularity)
            )
            values = self._group.concatenate(values.T).T
            results[dial] = _DialResult(values, self._group.compute_sum(item_ndcg.astype(float)))
            return float(values.mean(1).prod() ** (1 / len(metric_names)))

        search = run_search(GridSearch(dials), compute_score)
        if self._goal == "cheap":
            item_ndcg = np.array([results[dial].item_ndcg for dial in dials])
            return search.trials[select_highest_acceptable_dial(dials, item_ndcg)]
        if self._goal == "safe" and dials[0] == _NEAR_POPULAR_DIAL:
            gains = results[search.best.candidate].user_values - results[dials[0]].user_values
            if gains.sum() <= 2 * np.linalg.norm(gains):  # within two standard errors
                return search.trials[0]
        return search.best


def select_highest_acceptable_dial(dials: Sequence[Dial], item_ndcg: np.ndarray) -> int:
    """Returns the index of the highest dial whose NDCG is within `_MAX_NDCG_LOSS` of the best.

    `item_ndcg` has shape [dials, items]. The best dial is the first, unless another is
    significantly better. Standard errors are over items, because the trending items change.
    """

    def compute_gain_lower_bounds(reference: int) -> np.ndarray:
        gains = item_ndcg - item_ndcg[reference]
        # The constant bounds the standard error below by about the NDCG of one hit.
        standard_errors = np.sqrt(np.square(gains).sum(1) + 0.1)
        return np.where(np.arange(len(dials)) == reference, 0, gains.sum(1) - 2 * standard_errors)

    best = int(compute_gain_lower_bounds(0).argmax())
    is_acceptable = compute_gain_lower_bounds(best) >= -_MAX_NDCG_LOSS * item_ndcg[best].sum()
    return max(np.flatnonzero(is_acceptable).tolist(), key=lambda index: dials[index].gamma)
