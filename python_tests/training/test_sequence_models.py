"""`recurrent` and `sasrec`: kernels against references, and next-item recommendations."""

import copy
import functools

import numpy as np
import pandas as pd
import pytest
import torch
from processes import run_python
from samples import assert_near

from dclmdb_ext import Recommender
from dclmdb_ext.config.runtime import RuntimeSettings
from dclmdb_ext.data.event_log import EventLog
from dclmdb_ext.data.history import UserHistory
from dclmdb_ext.data.interactions import InteractionMatrix
from dclmdb_ext.methods import METHODS, Job
from dclmdb_ext.methods.families.sequential import TrainingSequences
from dclmdb_ext.methods.recurrent.batches import WINDOW, BatchSampler
from dclmdb_ext.methods.recurrent.network import BatchTensors, encode_events
from dclmdb_ext.methods.recurrent.trainer import RecurrentTrainer
from dclmdb_ext.methods.sasrec import run_transformer
from dclmdb_ext.model.components import replace_fields
from dclmdb_ext.model.queries import QueryBatch
from dclmdb_ext.model.sequences import FIRST_EVENT, UNKNOWN_TYPE, Sequences
from dclmdb_ext.model.user_encoders import normalize_rows
from dclmdb_ext.model.vector_index import SearchBackend
from dclmdb_ext.retrieval.recurrent import split_parameters
from dclmdb_ext.runtime.threads import use_torch_threads

CATEGORY_SIZE, CATEGORY_COUNT, CPU = 30, 6, torch.device("cpu")
NATIVE, NUMPY = (SearchBackend(RuntimeSettings(backend=name)) for name in ("auto", "torch"))


@functools.cache
def create_log():
    """Each user visits three categories in turn, and clicks five random items in each."""
    rng, rows = np.random.default_rng(0), []
    for user in range(300):
        for visit, category in enumerate(rng.permutation(CATEGORY_COUNT)[:3]):
            items = category * CATEGORY_SIZE + rng.permutation(CATEGORY_SIZE)[:5]
            rows += [(user, item, 1000 * visit + index) for index, item in enumerate(items)]
    return pd.DataFrame(rows, columns=["user", "item", "time"])


def fit_model(method, log, **settings):
    settings = {"dial": 0, "dim": 32, "epochs": 10, "device": "cpu"} | settings
    return Recommender(method, progress=False, **settings).fit(log)


@functools.cache
def get_model(method, **settings):
    return fit_model(method, create_log(), **settings)


def create_training_data(excludes_history=True):
    rng = np.random.default_rng(0)
    lengths = np.array([300, 2, 7, 2, 90, 5])
    indptr, gaps = np.append(0, lengths.cumsum()), rng.integers(0, 20, lengths.sum(), np.int16)
    gaps[indptr[:-1]] = FIRST_EVENT
    items = np.concatenate([rng.permutation(400)[:length] for length in lengths]).astype(np.int32)
    types = rng.integers(UNKNOWN_TYPE, UNKNOWN_TYPE + 3, len(items), np.int16)
    return TrainingSequences(
        Sequences(indptr, items, gaps, types),
        rng.integers(0, 3, len(items)).astype(np.float32),
        np.bincount(items, minlength=400).astype(np.float32),
        UNKNOWN_TYPE + 3,
        excludes_history,
    )


def create_settings(**values):
    defaults = {"dim": 32, "blocks": 1, "batch_size": 384, "temperature": 0.1, "dropout": 0.3}
    return METHODS["recurrent"].build_settings(defaults | {"candidates": 70} | values)


@pytest.mark.parametrize(
    "values",
    [{}, {"dim": 96, "blocks": 2, "dropout": 0.0, "candidates": 400}, {"rounding": True}],
    ids=str,
)
def test_fused_gradients_match_autograd(values):
    settings, data = create_settings(**{"rounding": False} | values), create_training_data()
    fused, reference = (
        RecurrentTrainer(settings, data, Job(RuntimeSettings(route=route), CPU))
        for route in ("auto", "autograd")
    )
    for trainer in (fused, reference):
        parameters = trainer.get_weights()["parameters"]
        parameters += 0.1 * torch.arange(len(parameters)).sin()
    batch = next(fused.sampler.iterate_batches(0))
    with use_torch_threads(1):
        results = fused.compute_gradients(batch)
    for actual, expected in zip(results, reference.compute_gradients(batch), strict=True):
        assert_near(actual, expected, 3e-2 if settings.rounding else 2e-5)
    with use_torch_threads(3):
        assert all(map(torch.equal, fused.compute_gradients(batch), results))


@pytest.mark.parametrize("excludes_history", [True, False])
def test_softmax_masks_target_and_earlier_items(excludes_history):
    data = create_training_data(excludes_history)
    items, indptr = data.sequences.items, data.sequences.indptr
    # Each (input item, target item) pair is unique, so it maps to one event index.
    events = {(items[i], items[i + 1]): i for i in range(len(items) - 1) if i + 1 not in indptr}
    covered = set()
    for batch in BatchSampler(create_settings(), data).iterate_batches(1):
        count, is_masked = len(batch.weights), BatchTensors.from_batch(batch, CPU).is_masked
        candidates = batch.items[2 * count :][:70]
        for row in range(count):
            covered.add(event := events[batch.items[row], batch.items[count + row]])
            origin = indptr[indptr <= event].max()
            expected = items[origin if excludes_history else event + 1 : event + 2]
            assert is_masked[row, :70].tolist() == np.isin(candidates, expected).tolist()
            assert batch.is_start[row] == (event == origin or row % WINDOW == 0)
    assert len(covered) == len(items) - 6


def create_events(lengths, seed=0):
    rng, indptr = np.random.default_rng(seed), np.append(0, np.cumsum(lengths))
    items = rng.integers(0, CATEGORY_SIZE * CATEGORY_COUNT, indptr[-1], np.int32)
    return EventLog(indptr, items, times=3000 + rng.exponential(50, indptr[-1]).cumsum())


@pytest.mark.parametrize(("dim", "blocks"), [(32, 1), (11, 2)])
def test_recurrent_inference_matches_numpy_and_training(dim, blocks):
    settings = {} if dim == 32 else {"dim": dim, "blocks": blocks, "epochs": 1}
    scorer = get_model("recurrent", **settings).model.scorer
    events = create_events([1, 0, 2, 3, 7, 32, 33, 70])
    actual, expected = (scorer.encode_sequences(events, backend) for backend in (NATIVE, NUMPY))
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, rtol=1e-4, atol=1e-4)

    sequences = scorer.event_encoder.encode_events(events)
    contexts = torch.tensor(np.stack([sequences.gaps, sequences.types], 1)).long()
    batch = BatchTensors(None, contexts, contexts[:, 0] == FIRST_EVENT, None, None, None)
    sizes = scorer.layer_sizes, scorer.event_encoder.context_count, dim
    parameters = split_parameters(torch.tensor(scorer.parameters), *sizes)
    outputs = encode_events(torch.tensor(scorer.items[events.items]), *parameters, batch, 0)
    vectors = normalize_rows(outputs.numpy()[events.indptr[3:] - 1]) / scorer.temperature
    np.testing.assert_allclose(actual["users"][2:], vectors, atol=1e-4)
    assert not actual["users"][1].any()


def test_sasrec_inference_matches_training():
    scorer, events = get_model("sasrec").model.scorer, create_events([9, 1, 9])
    weights = {
        name: torch.tensor(x) for name, x in (scorer.weights | {"items": scorer.items}).items()
    }
    for vector, items in zip(
        scorer.encode_sequences(events, NUMPY)["users"],
        np.split(events.items, events.indptr[1:-1]),
        strict=True,
    ):
        positions = torch.arange(scorer.max_length)[None, -len(items) :]
        expected = run_transformer(weights, torch.tensor(items)[None], positions, 0)[0, -1]
        assert_near(torch.tensor(vector), expected, 1e-4)


@pytest.mark.parametrize("backend", [NATIVE, NUMPY], ids=["native", "numpy"])
def test_resuming_from_stored_state_matches_full_sequence_encoding(backend):
    model, users = get_model("recurrent").model, np.array([3, 8, 3, 5])
    events, stored = create_events([2, 0, 5, 1]), model.history.take_users(users)
    added = InteractionMatrix.from_pairs(events.get_row_indices(), events.items, len(users))
    history = UserHistory(stored.positives.merge(added), stored.excluded_items)
    # The batch has no event log, so the encoder must use the stored states.
    actual = model.scorer.encode_users(QueryBatch(backend, history, users, stored, None, events))
    for row, user in enumerate(users):
        own, new = (
            create_log().query(f"user == {model.user_ids[user]}"),
            events.take_users(np.array([row])),
        )
        items = np.append(pd.Index(model.item_ids).get_indexer(own["item"]), new.items)
        whole = EventLog(
            np.array([0, len(items)]),
            items.astype(np.int32),
            times=np.append(own["time"], new.times),
        )
        expected = model.scorer.encode_sequences(whole, backend)["users"][0]
        np.testing.assert_allclose(actual[row], expected, atol=0.02)  # the states are float16


def get_categories(frame):
    return (frame["item"] // CATEGORY_SIZE).tolist()


@pytest.mark.parametrize("method", ["recurrent", "sasrec"])
def test_recommendations_favour_most_recent_category(method):
    model, log = get_model(method), create_log()
    for user in range(10):
        first, second, _ = {*range(CATEGORY_COUNT)} - {*get_categories(log[log["user"] == user])}
        for earlier, later in ((first, second), (second, first)):
            clicks = [x * CATEGORY_SIZE + index for x in (earlier, later) for index in range(3)]
            for known_user in (user, None):
                categories = get_categories(model.recommend_for(clicks, 10, user=known_user))
                assert categories.count(later) >= 7


def test_recurrent_uses_event_types_and_time_gaps():
    """The second event's type and time gap determine the third event's category."""
    rng, rows = np.random.default_rng(0), []
    for user in range(1200):
        is_like, is_late = rng.integers(0, 2, 2)
        first, second = rng.permutation(10)[:2] + 4 * CATEGORY_SIZE
        third = (2 * is_like + is_late) * CATEGORY_SIZE + rng.integers(5)
        time = 5000 if is_late else 10
        rows += [(user, first, "view", 0), (user, second, "like" if is_like else "view", time)]
        rows += [(user, third, "view", time + 10)]
    model = fit_model("recurrent", pd.DataFrame(rows, columns=["user", "item", "event", "time"]))
    for category, (event, time) in enumerate((x, t) for x in ("view", "like") for t in (10, 5000)):
        events = [
            {"item": 120, "event": "view", "time": 0},
            {"item": 121, "event": event, "time": time},
        ]
        assert get_categories(model.recommend_for(events, 3)) == [category] * 3


@pytest.mark.parametrize("method", ["recurrent", "sasrec"])
def test_update_scores_match_request_event_scores(method):
    model = get_model(method)
    seen = set(create_log().query("user == 7")["item"])
    items = [item for item in (0, 31, 62, 93, 94) if item not in seen]
    events = pd.DataFrame({"item": items, "time": 2005 + np.arange(len(items))})
    updated = copy.copy(model).update(pd.concat([events.assign(user=x) for x in (7, 999)]))
    for user, known_user in ((7, 7), (999, None)):
        expected = model.recommend_for(events, 5, user=known_user)
        actual = updated.score([user] * 5, expected["item"])
        # The tolerance allows for the change in item popularity that the update causes.
        np.testing.assert_allclose(actual, expected["score"], atol=0.05)


def test_new_item_is_similar_to_its_sequence_neighbours():
    rows = [
        (500 + user, item, 2005 + step)
        for user in range(20)
        for step, item in enumerate([user, 777, user + 5])
    ]
    model = copy.copy(get_model("recurrent")).update(
        pd.DataFrame(rows, columns=create_log().columns)
    )
    assert get_categories(model.similar_items(777, 5)) == [0] * 5


def test_forget_removes_only_deleted_user_state():
    model = get_model("recurrent")
    before, after = (x.model for x in (model, copy.copy(model).forget(4)))
    for name in ("users", "states", "last_times"):
        expected = getattr(before.scorer, name)[before.user_ids != 4]
        np.testing.assert_array_equal(getattr(after.scorer, name), expected)


@pytest.mark.parametrize("method", ["recurrent", "sasrec"])
def test_explanation_lists_most_recent_events(method):
    own = create_log().query("user == 2")["item"].tolist()
    category = own[-1] // CATEGORY_SIZE
    item = next(x for x in range(category * CATEGORY_SIZE, 999) if x not in own)
    explanation = get_model(method).explain(2, item)
    assert explanation.items.keys() <= set(own)
    own_visit = [x for x in own if x // CATEGORY_SIZE == category]
    new_user = get_model(method).explain(None, item, items=[own[0], own_visit[0]])
    assert next(iter(new_user.items)) == own_visit[0]


def test_explanation_ablates_dissimilar_recent_event(monkeypatch):
    model, events = get_model("recurrent"), [*range(120, 140), 0]
    expected = model.explain(None, 1, items=events).items[0]
    monkeypatch.setattr("dclmdb_ext.inference.explanations._SIMILAR_ITEM_COUNT", 0)
    assert model.explain(None, 1, items=events).items[0] == pytest.approx(expected)


def test_dislike_removes_item_from_state():
    model, last = get_model("recurrent"), create_log().query("user == 2").iloc[-1]
    events = [{"item": last["item"], "event": "dislike"}]
    actual = model.explain(2, 0, items=events).parts["taste"]
    others = create_log().query("user == 2")[["item", "time"]].iloc[:-1]
    assert actual == pytest.approx(model.explain(None, 0, items=others).parts["taste"], abs=1e-3)
    assert actual != pytest.approx(model.explain(2, 0).parts["taste"], abs=1e-2)


@pytest.mark.parametrize("method", ["recurrent", "sasrec"])
def test_refit_warm_starts_from_first_fit(method):
    """The first fit's data omits the first item, so item indices differ in the refit."""
    dataset, job = get_model(method).model.to_dataset(), Job(RuntimeSettings(progress=False), CPU)
    earlier = fit_model(method, create_log().query("item > 0"), epochs=1).model.to_dataset()
    method_class = METHODS[method]
    settings = method_class.resolve_defaults(
        method_class.build_settings({"dim": 32, "epochs": 8}), earlier.train
    )
    first = method_class(settings, earlier, CPU).fit(job)
    refit = method_class(settings, dataset, CPU).fit(Job(job.runtime, CPU, earlier=first))
    assert len(refit.history) < len(first.history)
    rows = pd.Index(dataset.item_ids).get_indexer(earlier.item_ids)
    cosines = (normalize_rows(refit.scorer.items[rows]) * normalize_rows(first.scorer.items)).sum(1)
    assert np.median(cosines) > 0.8


@pytest.mark.parametrize("method", ["recurrent", "sasrec"])
def test_single_event_histories_still_yield_recommendations(method):
    model = fit_model(method, pd.DataFrame({"user": range(40), "item": np.arange(40) % 7}))
    assert len(model.recommend(0, 3)) == 3


def test_saved_models_recommend_without_torch(tmp_path):
    for method in ("recurrent", "sasrec"):
        get_model(method).save(tmp_path / f"{method}.safetensors")
    script = """
        import sys
        from dclmdb_ext import Recommender
        for path in sys.argv[1:]:
            print(*Recommender.load(path).recommend_for([0, 1, 2], 3, user=5)["item"])
        assert "torch" not in sys.modules"""
    result = run_python(script, *sorted(tmp_path.iterdir()))
    assert result.returncode == 0, result.stderr
    expected = [
        get_model(x).recommend_for([0, 1, 2], 3, user=5)["item"] for x in ("recurrent", "sasrec")
    ]
    assert result.stdout.split() == list(map(str, pd.concat(expected)))


@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        ("parameters", lambda x: x[:-1]),
        ("states", lambda x: x[:-1]),
        ("last_times", lambda x: x[:-1]),
        ("layer_sizes", lambda x: x[:, ::-1] - 1),
    ],
)
def test_inconsistent_arrays_are_rejected(name, corrupt):
    model = get_model("recurrent").model
    scorer = replace_fields(model.scorer, **{name: corrupt(getattr(model.scorer, name))})
    with pytest.raises(ValueError, match=name):
        scorer.validate(*model.shape)
