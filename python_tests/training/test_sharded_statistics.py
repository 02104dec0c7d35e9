"""Item tables and metrics that ranks compute together equal those of a single process."""

import numpy as np
import pandas as pd
import pytest

from dclmdb_ext.config.data import DataSettings
from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.data.loading import load_split
from dclmdb_ext.data.splitting import Part
from dclmdb_ext.evaluation.evaluator import Evaluator
from dclmdb_ext.evaluation.validation import Validator
from dclmdb_ext.features.item_statistics import ItemStatistics
from dclmdb_ext.features.neighbours import ItemNeighbours
from dclmdb_ext.features.transitions import TransitionTable
from dclmdb_ext.model.base_scorer import Dial
from dclmdb_ext.model.vector_index import SearchBackend
from dclmdb_ext.retrieval.popularity import PopularityScorer
from dclmdb_ext.runtime.process_group import SINGLE_PROCESS, run_in_threads

RUNTIME = RuntimeSettings(device="cpu", threads=1)


def compare_with_single_process(compute):
    """Returns the result of `compute(dataset)` in one process, and on each of three ranks."""
    rng, row_count = np.random.default_rng(0), 4000
    log = pd.DataFrame(
        {
            "user": rng.integers(1, 300, row_count),
            "item": (150 * rng.random(row_count) ** 2).astype(int),
            "quantity": rng.integers(1, 4, row_count),
            "timestamp": 1_700_000_000 + 1000 * rng.permutation(row_count),
        }
    )

    def run_rank(group):
        split = load_split(log, DataSettings(repeats=True), 0, group=group)
        return compute(split.build_dataset(Part.INTERVENED, validated=True))

    return run_rank(SINGLE_PROCESS), run_in_threads(run_rank, 3)


def test_item_tables_match_single_process():
    def compute_tables(dataset):
        positives, item_count = dataset.history.positives, dataset.shape[1]
        neighbours = ItemNeighbours.from_positives(
            positives, item_count, SearchBackend(RUNTIME), 10, group=dataset.process_group
        )
        transitions = TransitionTable.from_dataset(dataset, 2, 10)
        return [
            dataset.weighted_popularity,
            ItemStatistics.from_dataset(dataset, np.float32([1e4, 1e5, 1e6]), True).table,
            neighbours.weights,
            neighbours.targets,
            transitions.to_csr().toarray(),
        ]

    expected, by_rank = compare_with_single_process(compute_tables)
    for tables in by_rank:
        for table, expected_table in zip(tables, expected, strict=True):
            np.testing.assert_allclose(table, expected_table, 1e-4, 1e-5)


def test_metrics_and_dial_match_single_process():
    def evaluate_popularity(dataset):
        evaluator = Evaluator(dataset, dataset.validation, RUNTIME)
        scorer = PopularityScorer.from_popularity(dataset.popularity)
        metrics = evaluator.evaluate_scorer(scorer, Dial(), evaluator.users, [5])
        dial, score = Validator(evaluator, 1000, "both", None).select_dial(scorer)
        # The validation sample has two users, so at least one of the three ranks has no user.
        sample = Validator(evaluator, 2, "cheap", None)
        sample.select_dial(scorer)
        sampled = evaluator.evaluate_scorer(scorer, Dial(), sample.users, [5])
        assert sampled.aggregates["users"] == 2
        return metrics.compute_summary("all") | {"dial": dial.gamma, "score": score}

    expected, by_rank = compare_with_single_process(evaluate_popularity)
    assert by_rank == [pytest.approx(expected, abs=1e-5)] * 3
