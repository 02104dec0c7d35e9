"""Small inputs and builders that several test files share."""

import dataclasses

import numpy as np
import pandas as pd
import torch
from scipy.sparse import csr_array

from dclmdb_ext.config.data import DataSettings
from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.data.dataset import Dataset, HeldOut
from dclmdb_ext.data.event_log import EventLog
from dclmdb_ext.data.history import UserHistory
from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.data.loading import load_split
from dclmdb_ext.data.preprocessing import PreprocessingConfig
from dclmdb_ext.data.splitting import Part
from dclmdb_ext.evaluation.evaluator import Evaluator, sample_users
from dclmdb_ext.methods import Batch, Job, find_method
from dclmdb_ext.model.base_scorer import Dial
from dclmdb_ext.training.sampling import ExampleSampler

ZERO_DIAL = Dial()


def generate_skewed_matrix(users=60, items=45, density=0.15, seed=0):
    """Returns a boolean users x items matrix with long-tailed item popularity."""
    rng = np.random.default_rng(seed)
    probabilities = 1 / np.arange(1, items + 1) ** 0.7
    probabilities = rng.permutation(
        np.minimum(probabilities * density / probabilities.mean(), 0.95)
    )
    return csr_array(rng.random((users, items)) < probabilities)


def generate_clustered_split(users=240, items=80, seed=0):
    """Returns training and held-out matrices with four clusters of users and items."""
    rng = np.random.default_rng(seed)
    is_preferred = np.arange(users)[:, None] % 4 == np.arange(items) % 4
    is_positive = rng.random((users, items)) < np.where(is_preferred, 0.6, 0.01)
    held_out = rng.random((users, items)) < 0.25
    return csr_array(is_positive & ~held_out), csr_array(is_positive & held_out)


def to_interaction_matrix(matrix, weights=None):
    matrix = csr_array(matrix).sorted_indices()
    return InteractionMatrix(
        matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32), weights
    )


def build_dataset(train, intervened=None, weights=None):
    positives = to_interaction_matrix(train, weights)
    return Dataset(
        event_log=EventLog(*positives[:2]),
        preprocessing=PreprocessingConfig(settings=DataSettings().to_dict()),
        history=UserHistory(positives, InteractionMatrix(*positives[:2])),
        intervened=intervened,
        user_ids=np.arange(train.shape[0]),
        item_ids=np.arange(train.shape[1]),
    )


def build_method(split, device="cpu", method="dclmdb", **overrides):
    method_type = find_method(method)
    return method_type(
        method_type.resolve_defaults(method_type.build_settings(overrides), split.train),
        split,
        torch.device(device),
    )


def build_job(method, route="auto", **fields):
    runtime = RuntimeSettings(progress=False, route=route, device=str(method.device))
    return Job(runtime, method.device, **fields)


def create_trainer(method, route="auto"):
    return method.create_trainer(build_job(method, route))


def fit_method(method, **fields):
    return method.fit(build_job(method, **fields))


def build_evaluator(train, held_out, **runtime):
    dataset = build_dataset(train)
    ground_truth = HeldOut(
        to_interaction_matrix(held_out), dataset.history.excluded_items, train.shape[1]
    )
    return Evaluator(dataset, ground_truth, RuntimeSettings(**runtime))


def evaluate_scorer(scorer, train, held_out, cutoffs, dial=ZERO_DIAL, most_users=10**9, **runtime):
    evaluator = build_evaluator(train, held_out, **runtime)
    return evaluator.evaluate_scorer(
        scorer, dial, sample_users(evaluator.users, most_users), cutoffs
    )


class SplitMatrices:
    """A split's parts as SciPy matrices over all of its ids."""

    def __init__(self, data, seed=0, given=None, with_test=True, **settings):
        self.split = split = load_split(
            data, DataSettings(**settings), seed, given or {}, with_test
        )
        self.kind, self.notes, self.fingerprint = split.kind, split.notes, split.fingerprint
        self.user_ids, self.item_ids = split.user_ids, split.item_ids
        split = dataclasses.replace(split, keeps_all_ids=True)
        dataset, width = split.build_dataset(Part.INTERVENED), len(split.item_ids)
        self.train, self.intervened = dataset.train, dataset.intervened
        held_out = (
            split.build_held_out(part, Part.INTERVENED, dataset.history)
            for part in (Part.VALIDATION, Part.TEST)
        )
        self.validation, self.test = (x and x.ground_truth.to_csr(width) for x in held_out)
        full = split.build_dataset(Part.TEST)
        self.whole = full.train
        self.seen = (
            split.build_dataset(Part.VALIDATION) if split.test_is_given else full
        ).history.excluded_items.to_csr(width)


def assert_near(actual, expected, tolerance=1e-5):
    """Compares in float64, with `tolerance` relative to the largest expected value."""
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    scale = max(expected.abs().max().item(), 1e-12) if expected.numel() else 1
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale)


def write_log(path, prefixes=("u", "i")):
    """Writes the clustered interactions as a CSV file with ratings and times."""
    users, items = (sum(generate_clustered_split()) != 0).nonzero()
    times = np.random.default_rng(0).permutation(len(users))
    a, b = prefixes
    rows = (f"{a}{u},{b}{i},{4 + t % 2},{t}\n" for u, i, t in zip(users, items, times, strict=True))
    path.write_text("user,item,rating,time\n" + "".join(rows))
    return path


def sample_epoch(method, epoch=0):
    """Returns all examples of one epoch as a single batch."""
    sampler = ExampleSampler(method, method.recipe)
    sampler.start_epoch(epoch)
    chunks = [chunk for _, chunk in sampler.iterate_chunks(range(sampler.steps))]
    return Batch(*map(torch.cat, zip(*chunks, strict=True)))


def generate_trend_log(users=300, items=400, rows=9000, seed=0):
    """Each user prefers one of four item groups, and each item's popularity peaks on one day."""
    rng = np.random.default_rng(seed)
    user, day = rng.integers(users, size=rows), rng.uniform(0, 100, rows)
    logits = -np.abs(day[:, None] - rng.uniform(-20, 100, items)) / 8 + rng.normal(size=items)
    logits += 2.5 * (user[:, None] % 4 == np.arange(items) % 4) + rng.gumbel(size=logits.shape)
    time = pd.Timestamp("2020-01-01") + pd.to_timedelta(day, "D")
    return pd.DataFrame({"user": user, "item": logits.argmax(1), "time": time})
