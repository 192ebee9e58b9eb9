import functools
import hashlib
import http.server
import threading
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import real_data, wave
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from pgf_lightning._utils.order import shuffled
from pgf_lightning.datamodules import (
    ArrayDataModule,
    CubicDataModule,
    MoonsDataModule,
    UCIDataModule,
    uci_files,
)


def targets(data):
    return [y.item() for _, y in data.train_dataloader()]


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 3000), st.integers(0, 2**32 - 1))
def test_orders_are_permutations(size, seed):
    assert sorted(shuffled(np.arange(size), size, seed, 1)) == list(range(size))


def test_orders_are_uniform():
    firsts = np.array([shuffled(np.arange(2), 10, seed, 1) for seed in range(1500)])
    assert stats.chisquare(np.unique(firsts, axis=0, return_counts=True)[1]).pvalue > 1e-3


def test_rows_stream_one_at_a_time_in_a_seeded_order():
    x, y = np.zeros((5000, 1)), np.arange(5000)
    assert targets(ArrayDataModule(x, y)) == targets(ArrayDataModule(x, y)) != targets(ArrayDataModule(x, y, seed=1))
    assert sorted(targets(ArrayDataModule(x, y))) == targets(ArrayDataModule(x, y, shuffle=False)) == y.tolist()


def test_held_out_rows_are_apart_and_last_in_a_time_series():
    x, y = np.zeros((100, 1)), np.arange(100)
    splits = ArrayDataModule(x, y, val_fraction=0.1, test_fraction=0.2).splits
    assert [part.size for part in splits] == [70, 10, 20]
    assert sorted(torch.cat([part.y for part in splits]).flatten().tolist()) == y.tolist()
    assert ArrayDataModule(x, y, test_fraction=0.2, shuffle=False).splits.test.y.min() == 80
    with pytest.raises(ValueError, match="test_fraction"):
        ArrayDataModule(x, y).test_dataloader()
    with pytest.raises(ValueError, match="x holds nan in row 0"):
        ArrayDataModule(x * np.nan, y)


def test_generated_problems():
    x, y = CubicDataModule(num_train=5000).splits.train
    assert (y - x**3).std().item() == pytest.approx(3, rel=0.05)
    x, y = MoonsDataModule(noise=0).splits.train
    centres = torch.where(y == 0, -1, 1) * torch.tensor([0.5, 0.25])
    torch.testing.assert_close((x - centres).norm(dim=1), torch.ones(1350).double())
    turned, still = MoonsDataModule(rotations=9).splits, MoonsDataModule().splits
    assert turned.train.size == 2250
    torch.testing.assert_close(turned.test.x, -still.test.x)


@pytest.mark.parametrize(
    ("name", "rows", "inputs", "mean"),
    [("concrete", 1030, 8, 35.818), ("energy", 768, 8, 22.307), ("energy_cooling", 768, 8, 24.588),
     ("kin8nm", 8192, 8, 0.7143), ("naval", 11934, 16, 0.975), ("power", 9568, 4, 454.365),
     ("protein", 45730, 9, 7.7485), ("wine", 1599, 11, 5.636), ("yacht", 308, 6, 10.495)],
)  # fmt: skip
def test_uci_sets(name, rows, inputs, mean):
    train, _, test = UCIDataModule(name, 3, real_data("uci")).splits
    assert train.x.shape == (round(0.9 * rows), inputs)
    assert torch.cat([train.y, test.y]).mean().item() == pytest.approx(mean, rel=1e-4)


def test_the_published_splits_of_power_and_protein():
    published = pd.read_excel(real_data("uci") / "Folds5x2_pp.xlsx", "Sheet5", engine="calamine").to_numpy()
    first_test_row = np.random.RandomState(1).permutation(9568)[8611]
    assert UCIDataModule("power", 0, real_data("uci")).splits.test.y[0] == published[first_test_row, -1]
    with pytest.raises(ValueError, match="split"):
        UCIDataModule("protein", 5)


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A made-up set in a zip archive, on a loopback server."""
    table = np.column_stack(wave(40))
    content = "\n".join(" ".join(map(repr, row)) for row in table.tolist()).encode()
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        archive.writestr("inner/set.data", content)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/set.zip"
        source = uci_files.Source("set.data", url, hashlib.sha256(content).hexdigest(), "inner/set.data")
        monkeypatch.setitem(uci_files.SOURCES, "yacht", source)
        monkeypatch.setenv("PGF_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield table
        server.shutdown()


def test_download_gives_the_standard_splits_and_is_cached(served, tmp_path):
    random = np.random.RandomState(1)
    order = [random.permutation(40) for _ in range(3)][2]
    np.testing.assert_array_equal(UCIDataModule("yacht", 2).splits.test.y[:, 0], served[order[36:], 2])
    (tmp_path / "cache" / "uci" / "set.data").write_text("damaged")
    assert UCIDataModule("yacht").splits.train.size == 36
    (tmp_path / "set.zip").unlink()
    assert UCIDataModule("yacht").splits.train.size == 36


def test_failed_downloads_say_why_and_cache_nothing(served, tmp_path):
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        archive.writestr("inner/set.data", "1 2 3")
    with pytest.raises(ValueError, match="SHA-256"):
        UCIDataModule("yacht").make_splits()
    (tmp_path / "set.zip").write_text("not found")
    with pytest.raises(OSError, match="pass that as data_dir"):
        UCIDataModule("yacht").make_splits()
    with pytest.raises(FileNotFoundError, match="does not exist"):
        UCIDataModule("yacht", data_dir=tmp_path).make_splits()
    assert not (tmp_path / "cache").exists()
