"""Presplit data sets and logs in directories and zip archives."""

import os
import shutil
import threading

import numpy as np
import pytest
from samples import SplitMatrices
from scipy import sparse

from dclmdb_ext.data.io.datasets import get_data_directory


def load_matrices(data, **settings):
    return SplitMatrices(data, **settings)


def get_nonzero_cells(part):
    return sorted(zip(*part.nonzero(), strict=True))


@pytest.fixture(params=["directory", "zip"])
def pack_files(request, tmp_path):
    def pack_files(files):
        root = tmp_path / "data"
        for name, content in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, str):
                (root / name).write_text(content)
            else:
                sparse.save_npz(root / name, content)
        return root if request.param == "directory" else shutil.make_archive(root, "zip", root)

    return pack_files


def test_dice_files_are_found_at_any_depth(pack_files):
    names = ["train", "train_skew", "val", "test"]
    files = {
        f"set/output/{name}_coo_record.npz": sparse.coo_array(([1.0], ([0], [index])), shape=(2, 5))
        for index, name in enumerate(names)
    }
    files["set/output/train_coo_adj_graph.npz"] = sparse.eye_array(7).tocoo()
    files["__MACOSX/set/._train_coo_record.npz"] = "junk"
    path = pack_files(files)
    split = load_matrices(path)
    assert (split.kind, split.train.shape) == ("ready-made", (2, 5))
    parts = split.train, split.intervened, split.validation, split.test
    assert [part.indices.tolist() for part in parts] == [[0, 1], [1], [2], [3]]
    assert load_matrices(path, split="random").train.nnz == 4


def test_adjacency_lists_keep_users_and_items_without_training_rows(pack_files):
    split = load_matrices(
        pack_files({"train.txt": "0 2 0\r\n1 \n\n3 1\n", "test.txt": "1 4\n0 1\n"})
    )
    assert split.train.shape == (4, 5)
    assert get_nonzero_cells(split.train) == [(0, 0), (0, 2), (3, 1)]
    assert get_nonzero_cells(split.test) == [(0, 1), (1, 4)]
    assert split.validation is None


def test_validation_is_sampled_from_training_rows_only(pack_files):
    items = " ".join(map(str, range(50)))
    split = load_matrices(
        pack_files({"train.txt": f"0 {items}\n1 {items}\n", "test.txt": "0 50\n"})
    )
    assert (split.train.nnz, split.validation.nnz, split.test.nnz) == (90, 10, 1)
    assert get_nonzero_cells(split.train + split.validation) == get_nonzero_cells(split.seen)


def test_coat_drops_test_pairs_that_are_training_positives(pack_files):
    split = load_matrices(
        pack_files({"train.ascii": "5 2 0\n0 0 4\n", "test.ascii": "4 5 0\n5 0 0\n"})
    )
    assert get_nonzero_cells(split.train) == [(0, 0), (1, 2)]
    assert get_nonzero_cells(split.test) == [(0, 1), (1, 0)]
    assert get_nonzero_cells(split.seen) == [(0, 0), (0, 1), (1, 2)]
    assert any("Dropped 1 test" in note for note in split.notes)


@pytest.mark.parametrize(
    "names",
    [
        ("train.txt", "valid.txt", "test.txt"),
        ("Train.csv", "val.tsv", "TEST.dat"),
        ("shop.train.inter", "shop.valid.inter", "shop.test.inter"),
    ],
)
def test_split_files_share_id_mapping_and_rating_scale(pack_files, names):
    contents = ["1 10 5\n1 20 4\n", "2 10 5\n", "1 30 3\n2 20 4\n"]
    split = load_matrices(pack_files(dict(zip(names, contents, strict=True))))
    assert split.item_ids.tolist() == ["10", "20", "30"]
    assert (get_nonzero_cells(split.validation), get_nonzero_cells(split.test)) == (
        [(1, 0)],
        [(1, 1)],
    )


@pytest.mark.parametrize(
    "files",
    [
        {"ml/u.data": "1\t2\t5\t9\n1\t3\t4\t9\n", "ml/u.item": "", "ml/u1.test": ""},
        {"ml/ratings.dat": "1::2::5::9\n1::3::4::9\n", "ml/movies.dat": "", "ml/users.dat": ""},
        {"ratings.csv": "userId,movieId\n1,2\n1,3\n", "tags.csv": "", "README.txt": ""},
        {"clicks.csv": "user,item\n1,2\n1,3\n", "README.txt": ""},
        {
            "combined_data_1.txt": "2:\n1,5,2001-01-01\n",
            "combined_data_2.txt": "3:\n1,4,2001-01-02\n",
            "movie_titles.csv": "",
        },
    ],
)
def test_log_file_is_detected_among_other_files(pack_files, files):
    split = load_matrices(pack_files(files))
    assert (split.item_ids.tolist(), split.train.nnz) == (["2", "3"], 2)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.png": "", "b.doc": ""}, r"neither a split.*a\.png, b\.doc"),
        (
            {"a.csv": "user,item\n1,2\n", "b.csv": "customer,sku\n1,2\n"},
            r"cannot be read as one log.*b\.csv",
        ),
        ({"a/ratings.csv": "", "b/ratings.csv": ""}, "several data sets: a, b"),
        ({"train.csv": "", "train.tsv": "", "test.csv": ""}, "several files for the train part"),
        ({"train.txt": "0 1\n1 -2\n", "test.txt": "0 2\n"}, r"train\.txt, line 2: '-2'"),
        ({"train.txt": "", "test.txt": "0 2\n"}, r"train\.txt holds 0 interactions"),
        ({"train.npz": "text", "test.npz": "text"}, r"train\.npz is not a valid SciPy"),
        ({"train.ascii": "1 2\n3\n", "test.ascii": "1 2\n"}, "not a matrix of ratings"),
    ],
)
def test_invalid_directory_raises_descriptive_error(pack_files, files, message):
    with pytest.raises(ValueError, match=message):
        load_matrices(pack_files(files))


def test_matrix_file_with_indices_out_of_range_is_rejected(tmp_path):
    arrays = {"data": [1], "indices": [9], "indptr": [0, 1], "shape": [1, 2], "format": "csr"}
    np.savez(tmp_path / "log.npz", **arrays)
    with pytest.raises(ValueError, match=r"log\.npz"):
        load_matrices(tmp_path / "log.npz")


@pytest.mark.parametrize(
    ("name", "shape", "positives"),
    [
        ("dice-ml10m", (37_962, 4_819), 1_371_473),
        ("dice-netflix", (32_450, 8_432), 2_212_690),
        ("gowalla", (29_858, 40_981), 1_027_370),
        ("coat", (290, 300), 2_674),
        ("ml-100k", (943, 1_682), 55_375),
        ("ml-latest-small", (610, 9_724), 48_580),
    ],
)
def test_public_data_loads_with_no_settings(name, shape, positives):
    if not any((get_data_directory() / (name + suffix)).exists() for suffix in ("", ".zip")):
        pytest.skip(f"{name} is not in $DCLMDB_DATA")
    all_positives = load_matrices(name).whole
    assert (all_positives.shape, all_positives.nnz) == (shape, positives)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_log_is_read_from_named_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "log.csv")
    threading.Thread(target=pipe.write_text, args=["user,item\na,b\nc,d\n"], daemon=True).start()
    assert load_matrices(pipe).train.nnz == 2
