"""Searches items by title or id, ignoring case, accents and punctuation."""

import heapq
import re
import unicodedata

import numpy as np

# A year and a trailing article, as in "Matrix, The (1999)", are not part of an exact title.
_TITLE_SUFFIX = re.compile(r"(?:, (the|an?))?(?:\s*\([^()]*\))*\s*$", re.IGNORECASE)
_UNDECOMPOSED_LETTERS = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "æ": "ae", "œ": "oe"})


def split_search_words(text: str) -> list[str]:
    """Returns the words of `text` in lower case, without accents."""
    if not text.isascii():
        decomposed = unicodedata.normalize("NFKD", text.casefold().translate(_UNDECOMPOSED_LETTERS))
        text = "".join(x for x in decomposed if not unicodedata.combining(x))
    return re.findall(r"[^\W_]+", text.lower())


class TitleSearch:
    """Indexes each item's normalised title and id, in descending order of popularity."""

    def __init__(self, ids: np.ndarray, titles: np.ndarray | None, popularity: np.ndarray) -> None:
        self._items = np.argsort(-popularity, kind="stable").tolist()
        self._titles = [""] * len(ids) if titles is None else titles.tolist()
        # Remove spaces, so that "spiderman" matches "Spider-Man".
        self._labels = [
            " ".join("".join(split_search_words(x)) for x in (self._titles[i], str(ids[i])))
            for i in self._items
        ]

    def find_items(self, text: str, id_match: int, count: int) -> list[int]:
        """Returns at most `count` item indices: exact titles, `id_match`, then partial matches.

        `id_match` is the index of the item whose id is `text`, or -1. A partial match contains
        every word of `text`. Matches at the start of a word rank first.
        """
        if not (words := split_search_words(text)):
            return [id_match] if id_match >= 0 else [] if text.strip() else self._items[:count]
        joined, longest = "".join(words), max(words, key=len)

        def rank_match(item: int) -> int:
            title = self._titles[item]
            title_words, suffix = split_search_words(title), _TITLE_SUFFIX.search(title[:300])
            assert suffix is not None
            stem = "".join(split_search_words(title[: suffix.start()]))
            if joined in ("".join(title_words), stem, (suffix[1] or "").lower() + stem):
                return 0
            if item == id_match or set(words) <= set(title_words):
                return 1 if item == id_match else 2
            starts = (any(x.startswith(word) for x in title_words) for word in words)
            return 3 if stem.startswith(joined) or all(starts) else 4

        matches = [
            item
            for item, label in zip(self._items, self._labels, strict=True)
            if item == id_match or (longest in label and all(word in label for word in words))
        ]
        # A stable sort, so popularity breaks ties.
        return heapq.nsmallest(count, matches, key=rank_match)
