"""The implicit library's models, configured as its documentation recommends."""

import pytest
import torch
from scipy.sparse import csr_matrix

implicit = pytest.importorskip("implicit")
threadpoolctl = pytest.importorskip("threadpoolctl")

# The best of 11 (alpha, regularization) pairs on the dice-ml10m validation set.
ALS_SETTINGS = {"factors": 128, "iterations": 10, "alpha": 10, "regularization": 70}


def limit_blas_threads(count):
    return threadpoolctl.threadpool_limits(count, "blas")


def to_float_csr(matrix):
    matrix = csr_matrix(matrix, dtype="float32")
    matrix.indptr, matrix.indices = matrix.indptr.astype("int32"), matrix.indices.astype("int32")
    return matrix


def fit_model(model_type, matrix, **settings):
    with limit_blas_threads(1):
        model = model_type(
            use_gpu=False, num_threads=torch.get_num_threads(), random_state=0, **settings
        )
        model.fit(matrix, show_progress=False)
    return model


def fit_als(matrix):
    return fit_model(implicit.als.AlternatingLeastSquares, matrix, **ALS_SETTINGS)


def fit_bpr(matrix, **settings):
    return fit_model(implicit.bpr.BayesianPersonalizedRanking, matrix, **settings)
