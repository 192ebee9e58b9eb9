import subprocess
import sys

import pytest
import torch
from scipy import integrate, stats

from pgf_lightning.filter.sampling import cache, lcd
from pgf_lightning.filter.sampling.sample_set import reorient
from pgf_lightning.linalg import random_samples


@pytest.mark.parametrize(
    ("points", "distance", "gradient"),
    [
        ([[0.5], [1.5]], 0.0219100847, [0.07191983, 0.08230305]),
        ([[1, 0.5], [-0.3, 1.2]], 0.0354034571, [-0.03196231, 0.02102157, 0.03117088, -0.00134110]),
    ],
)
def test_reference_values(points, distance, gradient):
    value, slope = lcd.lcd_distance(torch.tensor(points, dtype=torch.float64).T)
    assert value == pytest.approx(distance, abs=1e-9)
    assert slope.T.flatten().tolist() == pytest.approx(gradient, abs=1e-8)


def test_distance_is_the_integral_that_defines_it():
    points = torch.tensor([-1.5, -0.5, 0.5, 1.5]).double().numpy()

    def at_width(b):  # The squared difference of the two LCDs, integrated over all centres, over √π.
        def overlap(gap, variance):
            return 2 * b**2 * 3.141592653589793**0.5 * stats.norm.pdf(gap, scale=(2 * b**2 + variance) ** 0.5)

        return overlap(points[:, None] - points, 0).mean() - 2 * overlap(points, 1).mean() + overlap(0, 2)

    direct = integrate.quad(at_width, 0, 300, points=[1, 10], limit=200)[0]
    assert lcd.lcd_distance(torch.tensor([[0.5, 1.5]]).double())[0] == pytest.approx(direct, rel=1e-4)


def test_blocks_change_nothing(monkeypatch):
    half = random_samples(5, 60)
    whole = lcd.lcd_distance(half)
    monkeypatch.setattr(lcd, "_BLOCK_PAIRS", 49)
    torch.testing.assert_close(lcd.lcd_distance(half), whole)


@pytest.mark.parametrize(("dimension", "count"), [(1, 16), (3, 64), (10, 100)])
def test_optimised_sets_are_white_and_beat_whitened_random_ones(dimension, count):
    half = lcd.lcd_samples(dimension, count)
    torch.testing.assert_close(half @ half.T / half.shape[1], torch.eye(dimension).double())
    assert lcd.lcd_distance(half)[0] < 0.7 * lcd.lcd_distance(random_samples(dimension, count))[0]


def test_reorienting_keeps_the_covariance():
    factor = torch.randn(7, 7).double()
    turned = reorient(factor, 3)
    assert not torch.equal(turned, factor)
    torch.testing.assert_close(turned @ turned.T, factor @ factor.T)


def test_cache_is_reused_and_a_damaged_file_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("PGF_CACHE_DIR", str(tmp_path))
    builds, build, load = [], cache._build, cache.cached_lcd_samples.__wrapped__
    monkeypatch.setattr(cache, "_build", lambda *size: builds.append(size) or build(*size))
    first = load(3, 40)
    assert torch.equal(load(3, 40), first)
    assert len(builds) == 1
    (path,) = tmp_path.glob("samples/*.npz")
    path.write_bytes(path.read_bytes()[:-200])
    assert torch.equal(load(3, 40), first)
    assert len(builds) == 2


def test_concurrent_runs_build_a_set_once(tmp_path, monkeypatch):
    monkeypatch.setenv("PGF_CACHE_DIR", str(tmp_path))
    script = (
        "from pgf_lightning.filter.sampling import cache as c; build = c._build\n"
        "c._build = lambda *size: print('built') or build(*size)\n"
        "print(c.cached_lcd_samples(20, 600).sum().item())"
    )
    runs = [subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) for _ in range(2)]
    lines = sorted(line for run in runs for line in run.communicate()[0].split())
    assert lines == [lines[0], lines[0], "built"]
