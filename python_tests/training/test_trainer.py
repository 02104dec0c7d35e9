import numpy as np
import pytest
from samples import (
    build_dataset,
    build_method,
    evaluate_scorer,
    fit_method,
    generate_clustered_split,
    generate_skewed_matrix,
)
from scipy.sparse import csr_array

from dclmdb_ext.backbones import BACKBONES
from dclmdb_ext.config.fitting import TrainingSettings
from dclmdb_ext.methods import METHODS, Fitted
from dclmdb_ext.methods.families.gradient import GradientMethod
from dclmdb_ext.training.schedule import PlateauSchedule, Schedule

METHODS_AND_BACKBONES = [
    (name, b)
    for name, m in METHODS.items()
    for b, backbone_class in BACKBONES.items()
    if issubclass(m, GradientMethod) and m.supports_backbone(backbone_class)
]


def train_and_compute_recall(device, **settings):
    matrix, test = generate_clustered_split()
    intervened = csr_array(matrix.toarray() & (np.random.default_rng(0).random(matrix.shape) < 0.2))
    method = build_method(build_dataset(matrix, intervened=intervened), device, dim=16, **settings)
    scorer = fit_method(method).scorer
    return evaluate_scorer(scorer, matrix, test, [12]).compute_summary("held-out")["recall@12"]


@pytest.mark.parametrize(("name", "backbone"), METHODS_AND_BACKBONES)
def test_every_method_recovers_clusters(device, name, backbone):
    # A random ranking has a recall of 0.17.
    recall = train_and_compute_recall(
        device, method=name, backbone=backbone, batch_size=256, epochs=25
    )
    assert recall > 0.8


@pytest.mark.parametrize("backbone", ["mf", "lightgcn"])
def test_paper_recipe_recovers_clusters(device, backbone):
    assert (
        train_and_compute_recall(device, recipe="paper", backbone=backbone, epochs=15, lr=0.01)
        > 0.8
    )


def test_early_stopping_restores_best_model():
    scores, snapshots = iter([0.1, 0.5, 0.4, 0.3, 0.9]), []

    def validate_scorer(scorer):
        snapshots.append(scorer.users.copy())
        return next(scores)

    method = build_method(
        build_dataset(generate_skewed_matrix()), epochs=20, validate_every=2, patience=2
    )
    result = fit_method(method, validate=validate_scorer)
    assert (result.best_epoch, len(result.history)) == (4, 8)
    assert np.array_equal(result.scorer.users, snapshots[1])
    assert not np.array_equal(result.scorer.users, snapshots[-1])


@pytest.mark.parametrize("backbone", ["mf", "lightgcn"])
@pytest.mark.parametrize("lr", [1e3, 1e30])
def test_divergence_error_names_lr(device, backend, backbone, lr):
    method = build_method(
        build_dataset(generate_skewed_matrix()), device, backbone=backbone, lr=lr, epochs=3
    )
    with pytest.raises(ValueError, match=r"diverged.*`lr`"):
        fit_method(method)


@pytest.mark.parametrize(
    "dense", [[[1, 0]], [[1, 1, 1], [1, 0, 0]], np.eye(4), [[0, 0, 0], [0, 1, 0]]], ids=str
)
@pytest.mark.parametrize("backbone", ["mf", "lightgcn"])
def test_training_reduces_loss_on_tiny_logs(device, backend, backbone, dense):
    matrix = csr_array(np.array(dense, bool))
    result = fit_method(build_method(build_dataset(matrix), device, backbone=backbone, epochs=30))
    assert result.history[-1]["loss"] < result.history[0]["loss"]
    assert ("skipped 1 users" in result.notes[0]) == np.all(dense, axis=1).any()


def test_matrix_without_negatives_is_rejected():
    with pytest.raises(ValueError, match="every user has every item"):
        fit_method(build_method(build_dataset(csr_array(np.ones((2, 2), bool)))))


def test_default_learning_rate_decays_linearly():
    schedule = Schedule(TrainingSettings(epochs=2, lr=0.4))
    assert schedule.compute_learning_rates(0, 2, []) + schedule.compute_learning_rates(
        1, 2, []
    ) == pytest.approx([0.4, 0.3, 0.2, 0.1])


def test_plateau_schedule_reduces_learning_rate_and_then_stops():
    schedule = PlateauSchedule(TrainingSettings(lr=1e-3))
    plateau = [[0.5] + [0.4] * stale for stale in range(9)]
    assert [schedule.compute_learning_rates(0, 1, scores)[0] for scores in plateau] == [
        1e-3
    ] * 5 + [1e-4] * 4
    assert [schedule.should_stop(scores) for scores in plateau] == [False] * 8 + [True]


@pytest.mark.parametrize(
    ("recipe", "learning_rates"), [("default", [0.4, 0.3, 0.2, 0.1]), ("paper", [0.4, 0.04])]
)
def test_refit_runs_complete_schedule(recipe, learning_rates):
    method = build_method(
        build_dataset(generate_skewed_matrix()),
        recipe=recipe,
        epochs=50,
        lr=0.4,
        dim=4,
        init_std=0.3,
    )
    first = Fitted(None, [{"lr": 0.4}, {"lr": 0.04}, {"lr": 0.004}], best_epoch=2)
    assert [record["lr"] for record in fit_method(method, earlier=first).history] == pytest.approx(
        learning_rates
    )
