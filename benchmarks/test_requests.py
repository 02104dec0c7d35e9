"""Benchmarks one request on a loaded model against the same request to implicit's ALS."""

import copy
import functools
import itertools

import numpy as np
import pandas as pd
import pytest
from accuracy import compute_recall
from implicit_models import fit_als, limit_blas_threads, to_float_csr
from timing import Workload

QUERY_COUNT = 500
ONE_STAGE = list(itertools.product(["dice-ml10m", "gowalla"], ["dclmdb", "softmax"]))


@pytest.fixture(scope="session")
def als(split):
    return functools.cache(lambda name: fit_als(to_float_csr(split(name).train)))


def sample_nonzero_indices(counts):
    """Returns a random sample of the indices with a non-zero count."""
    return np.random.default_rng(0).permutation(np.flatnonzero(counts))[:QUERY_COUNT].tolist()


def compare_requests(comparison, label, subject, baseline, queries, target):
    """Times `subject` against `baseline` (implicit), which both take a query and k.

    `baseline` is timed with one and with two BLAS threads.
    """

    def cycle_queries(send_request):
        query_cycle = itertools.cycle(queries)
        return lambda: send_request(next(query_cycle), 10)

    baselines = {
        f"implicit, BLAS on {n}": Workload(
            cycle_queries(baseline), context=functools.partial(limit_blas_threads, n)
        )
        for n in (1, 2)
    }
    comparison.run_rounds(label, cycle_queries(subject), baselines, target)


def compare_user_requests(comparison, label, subject, baseline, parts, target):
    """Compares the latency and Recall@20 of `subject` and `baseline` on a sample of users.

    Each user's CSR row is sliced in advance, because slicing would dominate implicit's latency.
    """
    users, train = sample_nonzero_indices(np.diff(parts.train.indptr)), to_float_csr(parts.train)
    queries = [(user, train[user], train[user].indices.tolist()) for user in users]
    compare_requests(comparison, label, subject, baseline, queries, target)
    lists = (
        [send_request(query, 20)[0] for query in queries] for send_request in (subject, baseline)
    )
    comparison.add_recalls(*(compute_recall(x, parts.test[users]) for x in lists))


@pytest.mark.parametrize(
    ("name", "method", "target"), [*((*x, 2) for x in ONE_STAGE), ("gowalla", "blend", 1)]
)
def test_known_user_request_latency_on_cpu(comparison, split, model, als, name, method, target):
    subject, baseline = model(name, method), als(name)
    compare_user_requests(
        comparison,
        f"cpu: one user's top 10, {method}, {name}",
        lambda query, k: subject.recommend(query[0], k, as_frame=False),
        lambda query, k: baseline.recommend(query[0], query[1], k),
        split(name),
        target,
    )


@pytest.mark.parametrize(("name", "method"), ONE_STAGE)
def test_cold_start_user_request_latency_on_cpu(comparison, split, model, als, name, method):
    subject, baseline = model(name, method), als(name)
    compare_user_requests(
        comparison,
        f"cpu: a new user's top 10, {method}, {name}",
        lambda query, k: subject.recommend_for(query[2], k, as_frame=False),
        lambda query, k: baseline.recommend(0, query[1], k, recalculate_user=True),
        split(name),
        2,
    )


@pytest.mark.parametrize(("name", "method"), ONE_STAGE)
def test_similar_items_request_latency_on_cpu(comparison, split, model, als, name, method):
    subject, baseline = model(name, method), als(name)
    compare_requests(
        comparison,
        f"cpu: one item's neighbours, {method}, {name}",
        lambda item, k: subject.similar_items(item, k, as_frame=False),
        baseline.similar_items,
        sample_nonzero_indices(split(name).train.sum(0)),
        2,
    )


def test_request_option_latency_against_default_request(comparison, split, model):
    """The price filter's upper bound varies by request; prices and margins are random."""
    subject, rng = copy.copy(model("gowalla", "blend")), np.random.default_rng(0)
    ids = subject.model.item_ids
    values = {"price": rng.gamma(2, 3, len(ids)).round(2), "margin": rng.random(len(ids)).round(2)}
    subject.update(items=pd.DataFrame({"item": ids, **values}))
    users = sample_nonzero_indices(np.diff(split("gowalla").train.indptr))
    option_users, plain_users = itertools.cycle(users), itertools.cycle(users)
    options = {"boost": [{"where": {"margin": {"gte": 0.4}}, "factor": 2}], "diversity": 0.5}

    def send_request():
        where = {"price": {"gte": 2, "lt": 20 + (user := next(option_users)) % 7}}
        return subject.recommend(user, as_frame=False, where=where, **options)

    baselines = {"a plain request": lambda: subject.recommend(next(plain_users), as_frame=False)}
    comparison.run_rounds(
        "cpu: a range, a boost and diversity, blend", send_request, baselines, 0.5
    )
