"""Every dialect of delimited text parses to the same rows, or raises a specific error."""

import bz2
import csv
import gzip
import io
import lzma

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from samples import SplitMatrices

from dclmdb_ext import read_interactions
from dclmdb_ext.data.io import column_reader, delimited

ROWS = [("ida", "p7", 5.0), ("ida", "p2", 3.5), ("rené", "p7", 4.0), ("kai", "p10", 1.0)]
BODY = "ida,p7,5\nida,p2,3.5\nrené,p7,4\nkai,p10,1\n"
CLEAN = "user,item,rating\n" + BODY


def read_rows(path, **keywords):
    return list(read_interactions(path, **keywords).itertuples(index=False, name=None))


DIALECTS = {
    "clean": CLEAN,
    "no header": BODY,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "double colons": BODY.replace(",", "::"),
    "aligned with spaces": "".join(f" {line} \n" for line in CLEAN.split()).replace(",", "   "),
    "space after comma": CLEAN.replace(",", ", "),
    "windows line ends": CLEAN.replace("\n", "\r\n"),
    "old mac line ends": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "blank rows": "\n" + CLEAN.replace("3.5\n", "3.5\n\n   \n,,\n") + ",,\n\n",
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "all quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.split()),
    "comments above": "# made on Monday, by a script\n# second line\n" + CLEAN,
    "title and no header": "Ratings\n" + BODY,
    "excel's separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "spreadsheet": "\ufeffShop export\r\n\r\nCustomer ID;Product ID;Stars (1-5)\r\n"
    + BODY.replace(",", ";").replace(".", ",").replace("\n", "\r\n")
    + ";;\r\n",
    "recbole": "user_id:token\titem_id:token\trating:float\n" + BODY.replace(",", "\t"),
    "other order, more columns": ",RATING,movieId,review,userId\n"
    '0,5,p7,"long, and\non two lines",ida\n1,3.5,p2,,ida\n2,4,p7,12" disc,rené\n3,1,p10,-,kai\n',
    "two files joined": CLEAN.replace("rené", "user,item,rating\nrené"),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_all_csv_dialects_yield_identical_rows(write_file, dialect):
    assert read_rows(write_file(DIALECTS[dialect])) == ROWS


@pytest.mark.parametrize("dialect", DIALECTS)
def test_parsed_rows_are_independent_of_chunk_size(write_file, monkeypatch, dialect):
    monkeypatch.setattr(delimited, "CHUNK_CHARACTERS", 7)
    monkeypatch.setattr(column_reader, "SEGMENT_BYTES", 1)
    assert read_rows(write_file(DIALECTS[dialect])) == ROWS


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        (".gz", gzip.compress),
        (".bz2", bz2.compress),
        (".XZ", lzma.compress),
        (".zst", lambda data: pa.compress(data, "zstd", asbytes=True)),
    ],
)
def test_compressed_file_loads_and_truncated_file_raises(write_file, suffix, compress):
    compressed = compress(CLEAN.encode())
    assert read_rows(write_file(compressed, "log.csv" + suffix)) == ROWS
    with pytest.raises(ValueError, match=r"cut\.csv"):
        read_interactions(write_file(compressed[:-12], "cut.csv" + suffix))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_non_default_encoding_requires_encoding_setting(write_file, encoding):
    path = write_file(CLEAN.encode(encoding))
    with pytest.raises(ValueError, match="`encoding`"):
        read_interactions(path)
    assert read_rows(path, encoding=encoding) == ROWS


def test_text_ids_are_preserved_verbatim(write_file):
    ids = ["None", "NaN", "N/A", "08", "8", "8.0", "18014398509481985", "=A1", "<i>y</i>"]
    path = write_file("user,item\n" + "".join(f"{name},{name}\n" for name in ids))
    assert read_rows(path) == list(zip(ids, ids, strict=True))
    split = SplitMatrices(path)
    assert sorted(split.user_ids) == sorted(split.item_ids) == sorted(ids)
    assert any("look alike, as '8' and '8.0'" in note for note in split.notes)


@pytest.mark.parametrize("unusual_id", ["007", "+7", "0x7", "9" * 19])
def test_late_non_integer_id_is_preserved(write_file, unusual_id):
    ids = [*map(str, range(200)), unusual_id]
    assert read_rows(write_file("user,item\n" + "".join(f"{name},1\n" for name in ids))) == [
        (name, "1") for name in ids
    ]


def test_long_id_does_not_inflate_id_array_width(write_file):
    path = write_file(f"user,item\n{'x' * 200_000},a\n" + "".join(f"u{n},a\n" for n in range(1000)))
    ids = SplitMatrices(path).user_ids
    assert ids.nbytes < 10_000
    assert len(ids[-1]) == 200_000


def test_all_text_file_without_header_keeps_its_first_row(write_file):
    assert read_rows(write_file("ida,tea\nkai,jam\n")) == [("ida", "tea"), ("kai", "jam")]


def test_timestamp_third_column_is_not_inferred_as_rating(write_file):
    assert list(read_interactions(write_file("1 2 1700000000\n1 3 1700000005\n"))) == [
        *("user", "item", "time")
    ]


def test_settings_choose_columns_by_name_or_position(write_file):
    path = write_file("verdict,what,who\n5,p7,ida\n")
    assert read_rows(path, user_column="Who", item_column="2", rating_column="verdict") == ROWS[:1]
    assert read_rows(write_file(CLEAN), rating_column="none") == [row[:2] for row in ROWS]
    assert read_rows(write_file(BODY.replace(",", "~~")), separator="~~") == ROWS


@pytest.mark.parametrize("chunk_size", [5, 1000])
def test_netflix_block_format_is_parsed(write_file, monkeypatch, chunk_size):
    monkeypatch.setattr(delimited, "CHUNK_CHARACTERS", chunk_size)
    blocks = "7:\n30,4,2003-02-01\n31,2,2003-02-05\n\n8:\n9:\n30,5,2004-11-30\n"
    assert read_rows(write_file(blocks, "combined_data_2.txt")) == [
        ("30", "7", 4, pd.Timestamp("2003-02-01")),
        ("31", "7", 2, pd.Timestamp("2003-02-05")),
        ("30", "9", 5, pd.Timestamp("2004-11-30")),
    ]
    with pytest.raises(ValueError, match="line 7, column 'rating'"):
        read_interactions(write_file(blocks.replace("30,5", "30,x")))


@pytest.mark.parametrize(
    "dates",
    [
        ("2021-03-04", "2021-03-25"),
        ("2021-03-04T00:00:00Z", "2021-03-25 01:00:00+01:00"),
        ("2021/03/04", "2021/03/25"),
        ("04/03/2021", "25/03/2021"),
        ("3/4/2021", "3/25/2021"),
        ("04.03.2021 00:00", "25.03.2021 00:00"),
        ("4 Mar 2021", "25 Mar 2021"),
    ],
)
def test_date_formats_are_inferred(write_file, dates):
    log = read_interactions(write_file("user,item,date\n" + "".join(f"a,b,{d}\n" for d in dates)))
    assert list(log.time) == [pd.Timestamp("2021-03-04"), pd.Timestamp("2021-03-25")]


def test_ambiguous_dates_raise_error(write_file):
    path = write_file("user,item,date\na,b,01/01/2021\na,c,04/03/2021\n")
    with pytest.raises(ValueError, match=r"line 3.*'04/03/2021' is ambiguous.*time_format"):
        read_interactions(path)
    assert read_interactions(path, time_format="%d/%m/%Y").time[1] == pd.Timestamp("2021-03-04")
    with pytest.raises(ValueError, match="the day or the month could come first; set `time_format"):
        SplitMatrices(path)


INVALID_FILES = {
    "user,item,rating\nida,p7,5\nkai,p2,good\n": r"log\.csv, line 3, column 'rating': 'good'",
    'Title\n\nuser,item,rating,note\n,,,\n\nida,p7,5,"a\nb"\n \nkai,p2,?,c\n': "line 9.*a number",
    "user;item;rating\nida;p7;1,234\n": "'1,234' has an ambiguous decimal mark",
    "user,item,rating\nida,p7,inf\n": "'inf' is not a number",
    "user,item\n1.23457E+11,p7\n5,p2\n": r"line 2, column 'user'.*spreadsheet has rounded",
    "x,y,z\n7,8,9\n": "'x', 'y', 'z'.*`user_column` and `item_column`",
    "user,thing\nida,tea\n": "no item column",
    "1,2,3,4,5\n6,7,8,9,10\n": "no header.*by position",
    "user,item,item\n1,2,3\n": "2 columns called 'item'",
    CLEAN + "kai,p2\n": "line 6: expected 3 columns but found 2",
    'user,item\nida,"p7\nkai,p2\nkai,p3\n': "line 2: a quote is opened",
    "user,item,time\na,b,2021-03-04\na,c,soon\n": "line 3, column 'time': 'soon'",
    "": "is empty: it has 0 rows",
    "\n  \n": "is empty: it has 0 rows",
    "user,item,rating\n": "header but 0 rows",
    "user,item,rating\n,,\n": "header but 0 rows",
}


@pytest.mark.parametrize(("content", "message"), INVALID_FILES.items())
def test_invalid_text_file_raises_descriptive_error(write_file, content, message):
    with pytest.raises(ValueError, match=message):
        read_interactions(write_file(content))


def test_missing_column_error_lists_available_columns(write_file):
    with pytest.raises(ValueError, match=r"no column 'buyer' for `user_column`.*'user', 'item'"):
        read_interactions(write_file(CLEAN), user_column="buyer")


def test_known_header_determines_separator(write_file):
    assert read_rows(write_file("user;item\r\na:b|;a|\r\n")) == [("a:b|", "a|")]


any_id = st.text('ab7é ,;|"\n:', min_size=1, max_size=6).map(str.strip).filter(bool)


@settings(max_examples=40, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(any_id, any_id), min_size=1, max_size=8), st.sampled_from(",;\t|"))
def test_csv_module_output_round_trips(write_file, rows, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("user", "item"), *rows])
    assert read_rows(write_file(text.getvalue())) == rows
