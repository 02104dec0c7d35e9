import io
import json
import pickle
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
from processes import run_command, run_python

from dclmdb_ext import Recommender, evaluate
from dclmdb_ext.persistence.serialization import decode_array, encode_array

FORMAT_1 = Path(__file__).with_name("format_1")
EXPECTED = json.loads((FORMAT_1 / "answers.json").read_text())  # recorded with release 0.1.0
IDS = ["007", "7", "zoë", "nan", "a\0b", "=1+1"]


@pytest.fixture(scope="module")
def model():
    log = pd.DataFrame({"user": IDS * 2, "item": [2**62 + index for index in range(12)]})
    return Recommender("dclmdb", dim=4, epochs=3, dial=0.3, progress=False).fit(log)


@pytest.fixture
def path(model, tmp_path):
    model.save(tmp_path / "m.safetensors")
    return tmp_path / "m.safetensors"


def rewrite_file(path, mutate):
    """Applies `mutate` to the file's tensors and header, and writes a valid checksum."""
    with safetensors.safe_open(path, "np") as file:
        header = json.loads(file.metadata()["dclmdb_ext"])
    tensors = safetensors.numpy.load_file(path)
    mutate(tensors, header)
    body = safetensors.numpy.save(tensors, {"dclmdb_ext": json.dumps(header)})[:-4]
    path.write_bytes(body + zlib.crc32(body).to_bytes(4, "little"))


def test_save_and_load_round_trip(model, path):
    loaded = Recommender.load(path)
    pd.testing.assert_frame_equal(loaded.recommend(IDS), model.recommend(IDS))
    assert loaded.model.settings == model.model.settings
    loaded.save(path.with_name("again"))
    assert path.with_name("again").read_bytes() == path.read_bytes()


def test_file_objects_and_pickles_round_trip(model):
    model.save(file := io.BytesIO())
    for reloaded in (
        Recommender.load(io.BytesIO(file.getvalue())),
        pickle.loads(pickle.dumps(model)),
    ):
        pd.testing.assert_frame_equal(reloaded.recommend(IDS), model.recommend(IDS))
        pd.testing.assert_frame_equal(reloaded.positives(), model.positives())


def test_model_arrays_are_read_only(model):
    with pytest.raises(ValueError, match="read-only"):
        model.model.scorer.items[0] = 0


def test_format_1_model_file_loads():
    model = Recommender.load(FORMAT_1 / "drinks.safetensors")
    assert model.recommend("ann", 1)["item"].tolist() == ["tea"]
    assert model.recommend_for(["ale"], 2)["item"].tolist() == ["gin", "rum"]


@pytest.mark.parametrize("name", EXPECTED)
def test_format_1_reproduces_recorded_lists_and_metrics(name, tmp_path, capsys):
    Recommender.load(old := FORMAT_1 / f"{name}.safetensors").save(reloaded := tmp_path / "again")
    for path in (old, reloaded):
        model = Recommender.load(path)
        assert (
            " ".join(model.recommend(["u0", "u1", "u2", "u17"], 5)["item"])
            == EXPECTED[name]["recommend"]
        )
        assert (
            " ".join(model.recommend_for(["i1", "i4", "i7"], 5)["item"])
            == EXPECTED[name]["recommend_for"]
        )
        assert " ".join(model.similar_items("i3", 3)["item"]) == EXPECTED[name]["similar_items"]
        assert run_command(evaluate, "--model", path, "--data", FORMAT_1 / "log.csv", "--json") == 0
        metrics = json.loads(capsys.readouterr().out)["test"]
        assert all(metrics[x] == pytest.approx(EXPECTED[name][x]) for x in ("recall@20", "ndcg@20"))


def test_format_1_split_mismatch_mentions_preprocessing_change(tmp_path, capsys):
    (tmp_path / "log.csv").write_text(
        (FORMAT_1 / "log.csv").read_text() + "u0,i0,1,1\nu0,new,5,2\n"
    )
    assert (
        run_command(
            evaluate, "--model", FORMAT_1 / "softmax.safetensors", "--data", tmp_path / "log.csv"
        )
        == 2
    )
    assert "new rules" in capsys.readouterr().err


def test_any_corrupted_byte_is_detected(path):
    contents = path.read_bytes()
    for index in range(len(contents)):
        changed = bytearray(contents)
        changed[index] ^= (1, 3, 0x20, 0xFF)[index % 4]
        with pytest.raises(ValueError, match=r"damaged|not a"):
            Recommender.load(io.BytesIO(changed))


def test_corrupted_byte_is_detected_in_file(path):
    contents = path.read_bytes()
    for index in range(0, len(contents), 7):
        changed = bytearray(contents)
        changed[index] ^= (1, 3, 0x20, 0xFF)[index % 4]
        path.write_bytes(changed)
        with pytest.raises(ValueError, match=r"damaged|not a"):
            Recommender.load(path)


def test_overwritten_file_does_not_change_loaded_model(model, path):
    loaded = Recommender.load(path)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
        file.truncate(100)
    pd.testing.assert_frame_equal(loaded.recommend(IDS), model.recommend(IDS))


@pytest.mark.parametrize(
    "values", [[], [""], ["", "é\ud800", "[", ""], ["a\0b", "c"], [1, "a"], ["日本語"] * 50_000]
)
def test_text_arrays_round_trip(values):
    assert decode_array(encode_array(np.array(values, object)), "object").tolist() == values


def test_load_imports_neither_torch_nor_stored_module(path):
    def add_module_name(_, header):
        header["record"]["settings"]["entries"].append(["method", "this:Method"])

    rewrite_file(path, add_module_name)
    script = """
        import sys
        from dclmdb_ext import Recommender
        model = Recommender.load(sys.argv[1])
        model.recommend("7", as_frame=False)
        model.similar_items(2**62), model.recommend_for([2**62])
        print("torch" in sys.modules)
        try:
            model.fit("simulated")
        except ValueError as error:
            print(error, "this" in sys.modules)"""
    result = run_python(script, path)
    assert result.stdout.split()[-1] == "False"
    assert "register the method" in result.stdout
    assert result.stdout.split()[0] == "False" or "no native kernels" in result.stderr


@pytest.mark.parametrize("length", [0, 5, 200, -1])
def test_truncated_file_is_rejected(path, length):
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match="truncated"):
        Recommender.load(path)


def test_newer_format_is_rejected(path):
    rewrite_file(path, lambda _, header: header.update(format=99))
    with pytest.raises(ValueError, match="format 99, newer"):
        Recommender.load(path)


def test_non_model_files_are_rejected(path):
    torch.save({"a": 1}, path)
    with pytest.raises(ValueError, match="not a model"):
        Recommender.load(path)
    safetensors.numpy.save_file({"a": np.zeros(1)}, path)
    with pytest.raises(ValueError, match="not a dclmdb_ext model"):
        Recommender.load(path)


@pytest.mark.parametrize(
    "mutate",
    [
        lambda tensors, _: tensors["history.positives.items"].fill(100),
        lambda tensors, _: tensors["history.positives.indptr"].fill(-1),
        lambda tensors, _: tensors["scorer.items"].fill(np.nan),
        lambda tensors, _: tensors["item_ids"].fill(0),
        lambda tensors, _: tensors.update({"scorer.users": tensors["scorer.users"][:2]}),
        lambda tensors, _: tensors.update({"scorer.prior": tensors["scorer.prior"].astype(float)}),
        lambda tensors, _: tensors.update({"scorer.user_encoder.table": np.zeros((1, 1), "f")}),
        lambda tensors, _: tensors.pop("scorer.popularity"),
        lambda _, header: header["record"].update({"$kind": "os.system"}),
        lambda _, header: header["record"]["dial"].update(offset=-5),
        lambda _, header: header.update(record=None),
    ],
)
def test_invalid_arrays_are_rejected_on_load(path, mutate):
    rewrite_file(path, mutate)
    with pytest.raises(ValueError, match="damaged"):
        Recommender.load(path)


@pytest.mark.parametrize("failure", [OSError("No space left on device"), KeyboardInterrupt()])
def test_failed_save_preserves_previous_file(model, path, monkeypatch, failure):
    def write_half(tensors, temporary_path, metadata):
        temporary_path.write_bytes(b"half")
        raise failure

    before = path.read_bytes()
    monkeypatch.setattr(safetensors.numpy, "save_file", write_half)
    with pytest.raises(type(failure)):
        model.save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]
