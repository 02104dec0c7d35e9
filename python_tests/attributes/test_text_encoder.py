"""Text embeddings from a real sentence-transformers model."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from dclmdb_ext import InputError, Recommender

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
# No two titles share a word, so only semantic embeddings can relate the items.
TITLES = [
    "dog cat rabbit hamster kitten parrot pony goldfish poodle terrier".split(),
    "piano guitar trumpet cello flute saxophone harp clarinet trombone banjo".split(),
]


def test_text_encoder_ranks_cold_items_and_is_not_imported_for_inference(tmp_path):
    pytest.importorskip("sentence_transformers")
    rng = np.random.default_rng(0)
    rows = [(user, x) for user in range(80) for x in rng.choice(TITLES[user % 2], 4, replace=False)]
    titles = [*TITLES[0], *TITLES[1], "puppy", "violin"]
    model = Recommender("softmax", dim=8, text_encoder=ENCODER, progress=False).fit(
        pd.DataFrame(rows, columns=["user", "item"]),
        items=pd.DataFrame({"item": titles, "title": titles}),
    )
    assert model.recommend([0, 1], 1, allow=["puppy", "violin"]).item.tolist() == [
        "puppy",
        "violin",
    ]
    model.update(items=pd.DataFrame({"item": ["a", "b"], "title": ["accordion", "spaniel"]}))
    model.save(tmp_path / "model.safetensors")
    script = f"""
import sys, dclmdb_ext
model = dclmdb_ext.Recommender.load({str(tmp_path / "model.safetensors")!r})
print(*model.recommend([0, 1], 1, allow=["a", "b"]).item)
print(*{{"torch", "transformers"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["b", "a"]


def test_text_encoder_requires_item_titles():
    log = pd.DataFrame({"user": [1, 2], "item": [1, 2]})
    with pytest.raises(InputError, match="needs `items` with a title"):
        Recommender("popular", text_encoder=ENCODER, progress=False).fit(log)
