import csv
import itertools
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_same_belief, real_data, small, trainer

from pgf_lightning import OutlierWarning, ProgressiveNet
from pgf_lightning._utils.rows import Rows
from pgf_lightning.datamodules import TableDataModule
from pgf_lightning.model.features import Features
from pgf_lightning.tables import inference, reading, spool


def houses(size=60, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({
        "Floor area": random.uniform(400, 3000, size).round(2),
        "town": random.choice(["Köln", "New York", "Oslo"], size),
        "sold": pd.Timestamp("2023-01-01") + pd.to_timedelta(random.integers(0, 500, size), "D"),
        "age": np.where(np.arange(size) % 10 == 3, np.nan, random.integers(1, 90, size)),
    })  # fmt: skip
    price = frame["Floor area"] / 10 + 80 * (frame["town"] == "Oslo") + random.normal(0, 5, size)
    return frame.assign(price=price.round(2))


def encoded(source, target="price", **options):
    data = TableDataModule(source, target, test_fraction=0, **options)
    cells, y = data.splits.train.take(np.arange(data.splits.train.size))
    return Rows(Features.of(data.schema.kinds, cells)(cells), y)


def write(text, name="table.csv", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


def as_csv(frame=None, **options):
    return (houses() if frame is None else frame).to_csv(index=False, **options)


def trained(frame, target="price", **options):
    model = small(hidden=[10], **options)
    trainer(max_epochs=3).fit(model, datamodule=TableDataModule(frame, target, test_fraction=0))
    return model


def saved_as(name, save):
    save(name)
    return name


def spelt(number):
    return houses().assign(**{name: houses()[name].map(number) for name in ("Floor area", "price")})


VARIANTS = {
    "plain": lambda: write(as_csv()),
    "tabs": lambda: write(as_csv(sep="\t")),
    "pipes": lambda: write(as_csv(sep="|")),
    "spaces": lambda: write(as_csv(sep=" ", na_rep="?").replace(" 20", "   20")),
    "decimal commas": lambda: write(as_csv(sep=";", decimal=",")),
    "quoted decimal commas": lambda: write(as_csv(decimal=",")),
    "thousands": lambda: write(as_csv(spelt("${:,.2f}".format))),
    "german thousands": lambda: write(
        as_csv(spelt(lambda v: f"{v:,.2f}".translate(str.maketrans(".,", ",."))), sep=";", decimal=",")
    ),
    "all quoted": lambda: write(as_csv(quoting=csv.QUOTE_ALL)),
    "byte-order mark": lambda: write(as_csv(), encoding="utf-8-sig"),
    "crlf": lambda: write(as_csv(lineterminator="\r\n")),
    "cr": lambda: write(as_csv(lineterminator="\r")),
    "upper case": lambda: write(as_csv(na_rep="NA").upper()),
    "padded": lambda: write(as_csv().replace(",", " , ")),
    "decomposed": lambda: write(unicodedata.normalize("NFD", as_csv()[:900]) + as_csv()[900:]),
    "day first": lambda: write(as_csv(date_format="%d/%m/%Y")),
    "month first": lambda: write(as_csv(date_format="%m/%d/%y")),
    "dotted dates": lambda: write(as_csv(date_format="%d.%m.%Y")),
    "month names": lambda: write(as_csv(date_format="%b %d, %Y")),
    "timestamps": lambda: write(as_csv(date_format="%Y-%m-%dT%H:%M:%SZ")),
    "empty rows": lambda: write("\n" + as_csv().replace("\n", "\n\n,,,,\n", 5) + ",,,,\n"),
    "empty columns": lambda: write(as_csv().replace("\n", ",,\n")),
    "title": lambda: write("House sales, 2023\nexported\n\n" + as_csv()),
    "padded title": lambda: write("House sales,,,,\n,,,,\n" + as_csv()),
    "index column": lambda: write(houses().to_csv()),
    "xlsx": lambda: saved_as("t.xlsx", lambda name: houses().to_excel(name, index=False, startrow=2, startcol=1)),
    "parquet": lambda: saved_as("t.parquet", houses().to_parquet),
    "nullable types": lambda: houses().convert_dtypes().astype({"town": "category"}),
    "records": lambda: houses().to_dict("records"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_same_table_saved_in_other_ways(variant):
    torch.testing.assert_close(encoded(VARIANTS[variant]()), encoded(houses()), rtol=0, atol=0)


def test_encoding_by_hand():
    text = "n,kind,when,y\n1,b,06:00,1.5\n?,a,18:00,2.5\n4,B,00:00,\n-200,b,12:00,3.5\n"
    x, y = encoded(write(text), "y", na_values=-200)
    # n and its flag; whether kind is a; the daily and half-daily waves; no surprise.
    assert x.tolist() == [
        [1, 0, 0, 1, 0, 0, -1, 0],
        [1, 1, 1, -1, 0, 0, -1, 0],
        [1, 1, 0, 0, -1, 0, 1, 0],
    ]
    assert y.flatten().tolist() == [1.5, 2.5, 3.5]


def test_a_numeric_first_row_is_data():
    x, y = encoded(write("1 2.5\n2 3.5\n3 4.5\n"), None)
    assert (x[:, 0].tolist(), y[:, 0].tolist()) == ([1, 2, 3], [2.5, 3.5, 4.5])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no rows"),
        ("a,price\n", "has no rows"),
        ("a,b,price\n1,2,3\n4,5\n6,7,8\n", "line 3: expected 3 cells, found 2"),
        ("a,price\n1,2\n3,4\n5,6,7\n8,9\n", "line 4: expected 2 cells, found 3"),
        ("A,A,price\n1,2,3\n", "two columns named 'A'"),
        ("a,price\n39.0,1.5\n39.1 mm,2\n40,3\n", "column 'a', line 3: '39.1 mm' is not a number"),
        ("a,price\n1,inf\n2,3.5\n", "line 2: 'inf' is not finite"),
        ('a,price\n"3,750",1\n"4,200",5\n', "Set decimal"),
        ("a;price\n3.750;1\n4.200;5\n", "Set decimal"),
        ("a,price\n01/02/2024,1\n03/04/2024,5\n", "line 2: '01/02/2024'.*Set dayfirst"),
        ("a,price\n13/02/2024,1\n02/13/2024,5\n", "line 3: '02/13/2024' is not a date"),
        ("a,price\nx,1\ny,2\nTotal,3\n", "line 4: this looks like a row of totals"),
        ("a,price\n" + "1,2.5\n2,3.5\n" * 5 + ",30\n", "line 12: this looks like a row of totals"),
        ('a,price\n"x,1\ny,2\n', "quote"),
        ("a,prize\n1,2\n", "Did you mean 'prize'"),
        ("price\n1\n2\n", "no column to predict from"),
        ("a,price\n" + "".join(f"{n} kg,{n}.5\n" for n in range(30)), "number with a unit"),
    ],
)
def test_what_is_wrong_or_ambiguous_gets_a_message(text, message):
    with pytest.raises(ValueError, match=message):
        encoded(write(text))


def test_options_settle_what_is_ambiguous():
    text = 'a,b,price\n"3,750",01/02/1970,1.5\n'.replace("1.5", "7")
    assert encoded(write(text), decimal=".", dayfirst=True).x[0, :2].tolist() == [3750, 31]
    assert encoded(write(text), decimal=",", dayfirst=False).x[0, :2].tolist() == [3.75, 1]
    with pytest.raises(ValueError, match="set encoding"):
        encoded(write(as_csv(), encoding="cp1252"))
    torch.testing.assert_close(encoded("table.csv", encoding="cp1252"), encoded(houses()))


def test_the_schema_is_printed_and_identifiers_are_left_out(capsys):
    frame = houses().assign(**{"Unnamed: 0": range(60)}, note=[f"remark {n}" for n in range(60)])
    frame.loc[:1, "price"] = np.nan
    assert encoded(frame).x.shape == encoded(houses()).x[2:].shape
    printed = capsys.readouterr().out
    for line in (
        "Task: regression",
        "left out: an identifier",
        "left out: row numbers",
        "3 categories (Köln, New York, Oslo)",
        "2 skipped",
    ):
        assert line in printed


@pytest.mark.parametrize(
    ("values", "options", "shape"),
    [
        (["a", "b", "c"], {}, (60, 3)),
        (["no", "yes"], {}, (60,)),
        ([0, 1, 2], {}, (60, 3)),
        ([3, 5, 8], {"task": "classification"}, (60, 3)),
    ],
)
def test_classification_is_inferred(values, options, shape):
    frame, model = houses().assign(price=np.resize(values, 60)), small()
    trainer().fit(model, datamodule=TableDataModule(frame, "price", **options))
    model.save("model.ckpt")
    assert ProgressiveNet.load_from_checkpoint("model.ckpt").predict(frame).probs.shape == shape
    with pytest.raises(ValueError, match="'9' is not one of"):
        trainer().test(model, datamodule=TableDataModule(frame.assign(price=9), "price"))


def test_the_likelihood_overrides_the_inferred_task_and_targets_can_be_several():
    assert trained(houses().assign(price=np.arange(60) % 3), likelihood="poisson").task == "regression"
    assert trained(houses(), ["price", "floor_area"]).predict(houses()).mean.shape == (60, 2)


def test_new_tables_match_by_name_and_surprises_widen_the_uncertainty():
    model, new = trained(houses(200)), houses(30, seed=1)
    known = model.predict(new)
    assert (known.mean - torch.tensor(new["price"].to_numpy())).abs().mean() < 8
    other = write(as_csv(new.iloc[:, -2::-1].rename(columns=str.upper), sep=";", decimal=",", date_format="%d.%m.%Y"))
    assert torch.equal(model.predict(other).mean, known.mean)
    for surprise in (new.assign(town="Paris"), new.assign(**{"Floor area": np.nan})):
        assert model.predict(surprise).epistemic_variance.mean() > 4 * known.epistemic_variance.mean()
    with pytest.raises(ValueError, match=r"lacks the columns \['town'\]"):
        model.predict(new.drop(columns="town"))


def test_a_second_fit_keeps_the_first_tables_schema():
    model = trained(houses())
    schema = model.tables.schema
    trainer().fit(model, datamodule=TableDataModule(houses(40, seed=1).iloc[:, ::-1], test_fraction=0))
    assert (model.tables.schema, model.rows_seen) == (schema, 100)


def test_an_outlier_is_named_by_its_line():
    frame = houses(200)
    frame.loc[41, "price"] = 1e5
    with pytest.warns(OutlierWarning, match="line 43"):
        trained(write(as_csv(frame)))


def test_a_large_file_goes_through_in_pieces(monkeypatch):
    frame = houses(400).assign(town=["Oslo"] * 397 + ["Rare"] + ["Oslo"] * 2)
    whole = encoded(write(as_csv(frame)))
    monkeypatch.setattr(reading, "_CHUNK_CELLS", 100)
    monkeypatch.setattr(spool, "_IN_MEMORY_BYTES", 1000)
    torch.testing.assert_close(encoded("table.csv"), whole)
    monkeypatch.setattr(inference, "_SAMPLE_ROWS", 20)
    assert "Rare" in inference.sample_rows(reading.Table("table.csv")).columns[1]


def test_an_endless_stream_loses_no_row_between_fits():
    def feed():
        return (row for seed in itertools.count() for row in houses(50, seed).to_dict("records"))

    straight, stopped, data = small(), small(), TableDataModule(feed(), "price")
    trainer(max_steps=200).fit(straight, datamodule=TableDataModule(feed(), "price"))
    for steps in (60, 140):
        trainer(max_steps=steps).fit(stopped, datamodule=data)
    assert straight.rows_seen == 200
    assert_same_belief(straight, stopped)


@pytest.mark.parametrize(
    ("name", "target", "options", "rows", "inputs"),
    [
        ("tables/penguins.csv", "species", {}, 344, 7),
        ("tables/auto-mpg.data", 0, {}, 398, 7),
        ("tables/AirQualityUCI.csv", "CO(GT)", {}, 9357, 14),
        ("tables/AirQualityUCI.csv", "CO(GT)", {"na_values": -200}, 7674, 14),
        ("streams/bike_hour.csv", "cnt", {"ignore": ["casual", "registered"]}, 17379, 14),
        ("streams/elec.csv", "class", {}, 45312, 6),
    ],
)
def test_real_files(name, target, options, rows, inputs):
    data = TableDataModule(real_data(name), target, **options)
    assert (sum(part.size for part in data.splits), len(data.schema.inputs)) == (rows, inputs)
