"""Tables in any dialect read back as they were, and no text makes a parser fail without a message."""

import csv
import datetime
import os
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as some

from pgf_lightning.tables.chunks import Chunk
from pgf_lightning.tables.encoder import Encoder
from pgf_lightning.tables.inference import Hints, infer_schema, sample_rows
from pgf_lightning.tables.reading import Table
from pgf_lightning.tables.schema import category_code
from pgf_lightning.tables.spelling import Spelling

WORDS = ["Ely, Cambs", "King's Lynn", 'the "Wash"', "a;b", "Köln", "x|y", "Rye"]
FUZZ = settings(
    max_examples=int(os.environ.get("PGF_FUZZ_EXAMPLES", 150)),
    derandomize="PGF_FUZZ_EXAMPLES" not in os.environ,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


def read(path):
    """The names, and the cells as the model gets them."""
    table = Table(path)
    sample = sample_rows(table)
    schema = infer_schema(sample, Hints(targets=()), Spelling(), table.delimiter)
    return [column.name for column in schema.inputs], Encoder(schema).look_at(sample, table.delimiter).inputs(sample)


def cell(text, kind, spelling):
    return spelling.read(Chunk(["c"], [np.array([text], object)], np.zeros(1, int)), 0, kind)[0]


@pytest.mark.parametrize("seed", range(60))
def test_random_tables_in_random_dialects(seed):
    random = np.random.default_rng(seed)

    def pick(*options):
        return options[random.integers(len(options))]

    size, delimiter, decimal, minus = pick(30, 150), pick(*",;\t| "), pick(*".,"), pick("-{}", "{}-", "({})")
    numbers, days = (100 * random.normal(size=(size, 2))).round(2), random.integers(19_000, 20_000, size)
    numbers[random.random(size) < pick(0, 0.1), 0] = np.nan
    words, form = random.choice(WORDS, size).tolist(), pick("%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y", "%d-%b-%Y")

    def spelt(value):
        return (
            "NA"
            if np.isnan(value)
            else (minus if value < 0 else "{}").format(f"{abs(value):.2f}".replace(".", decimal))
        )

    dates = pd.to_datetime(days, unit="D").strftime(form)
    rows = [[spelt(a), word, date, spelt(b)] for (a, b), word, date in zip(numbers, words, dates, strict=True)]
    if pick(False, False, True):  # R's row names.
        rows = [[index + 1, *row] for index, row in enumerate(rows)]
    quoting = pick({}, {"quoting": csv.QUOTE_ALL}, {"quotechar": "'"}, {"escapechar": "\\", "doublequote": False})
    with Path("table.csv").open("w", newline="", encoding=pick("utf-8", "utf-8-sig")) as file:
        file.write("".join(f"# Note {line}{', more' * (line % 3)}\n" for line in range(pick(0, 1, 130))))
        writer = csv.writer(file, delimiter=delimiter, lineterminator=pick("\n", "\r\n"), **quoting)
        writer.writerows([["T", "town", "day", "t"], *rows])
    names, cells = read("table.csv")
    assert names == ["T", "town", "day", "t"]
    np.testing.assert_allclose(
        cells, np.c_[numbers[:, 0], [*map(category_code, words)], days, numbers[:, 1]], rtol=1e-14
    )


def test_a_header_may_begin_with_a_hash():
    Path("table.csv").write_text("# A note\n# a,b\n1,2\n3,5\n4,7\n")
    names, cells = read("table.csv")
    assert (names, len(cells)) == (["# a", "b"], 3)


def test_a_full_stop_makes_no_other_category():
    assert category_code("Oslo.") == category_code("oslo") != category_code("os.lo")


def test_a_very_long_cell():
    pd.DataFrame({"note": ["word " * 40_000, *"ab" * 10], "b": range(21)}).to_csv("table.csv", index=False)
    assert read("table.csv")[1][:, 1].tolist() == list(range(21))


def test_a_hidden_sheet_is_passed_over():
    book = openpyxl.Workbook()
    for sheet, name in (book.active, "old"), (book.create_sheet(), "new"):
        for row in [name, "b"], [1, 2], [3, 5]:
            sheet.append(row)
    book.active, book.worksheets[0].sheet_state = 1, "hidden"
    book.save("table.xlsx")
    assert read("table.xlsx")[0] == ["new", "b"]


def test_arrow_dates():
    days = pd.Series([datetime.date(1970, 1, 3), None], dtype="date32[pyarrow]")
    np.testing.assert_array_equal(read(days.to_frame("day"))[1][:, 0], [2, np.nan])


@FUZZ
@given(
    some.decimals(-1e12, 1e12, places=2),
    some.sampled_from([(".", ""), (".", ","), (".", " "), (".", "'"), (",", ""), (",", "."), (",", "\u202f")]),
    some.sampled_from(["-{}", "−{}", "({})", "{}-", "-${}", "-{} €"]),
    some.booleans(),
)
def test_a_spelt_number_is_read_right_or_refused(value, marks, minus, is_known):
    text = f"{abs(value):,f}".translate({ord("."): marks[0], ord(","): marks[1]})
    text = minus.format(text) if value < 0 else text
    assert cell(text, "number", Spelling(marks[0] if is_known else None)) == float(value)


@FUZZ
@given(
    some.datetimes(datetime.datetime(1700, 1, 1), datetime.datetime(2200, 1, 1)),
    some.sampled_from(["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d %b %Y", "%B %d, %Y"]),
    some.sampled_from([" %H:%M:%S", " %I:%M:%S %p"]),
)
def test_a_spelt_date_is_read_right_or_refused(moment, day, clock):
    days = (moment.replace(microsecond=0) - datetime.datetime(1970, 1, 1)) / datetime.timedelta(1)
    if "/%Y" in day and moment.month != moment.day <= 12:
        with pytest.raises(ValueError, match="dayfirst"):
            cell(moment.strftime(day + clock), "date", Spelling())
    else:
        assert cell(moment.strftime(day + clock), "date", Spelling()) == pytest.approx(days, abs=1e-7)


PIECES = some.sampled_from(
    [*"0123456789.,-+/:;e%() \t\n\"'\\#$|", "12", "2024", "jan", "pm", "inf", "NA", "٣", "²", "\r"]
)


def outcome(function, *arguments):
    """The result, or else the message, which must be one line of our own."""
    try:
        return function(*arguments)
    except ValueError as error:
        failure = error
    assert type(failure) is ValueError
    assert "\n" not in str(failure)
    return str(failure)


@FUZZ
@given(
    some.lists(PIECES, max_size=14).map("".join) | some.text(max_size=12), some.sampled_from(["number", "date", "time"])
)
def test_any_cell_gives_a_value_or_one_line(text, kind):
    result = outcome(cell, text, kind, Spelling("."))
    assert result.startswith("column 'c'") if isinstance(result, str) else not np.isinf(result)


@FUZZ
@given(some.lists(some.lists(PIECES, max_size=8).map("".join), max_size=10).map("\n".join))
def test_any_file_gives_a_table_or_one_line(text):
    Path("table.csv").write_text(text, encoding="utf-8", newline="")
    result = outcome(read, "table.csv")
    assert "table" in result or "column" in result if isinstance(result, str) else result[1].shape[1] == len(result[0])
