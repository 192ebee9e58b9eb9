"""The UCI regression sets, under the paper's protocol and under the standard one."""

from pathlib import Path

from pgf_lightning.datamodules import UCIDataModule, uci_files

from .figures import cubic_run
from .methods import LABELS, fit, score
from .runner import Runner, mean, spread, table, values

LARGE = ("kin8nm", "power", "naval", "protein")

# Winheim & Hanebeck (2025), Table I: the mean and sd of the RMSE, then of the NLL.
PAPER = {
    "concrete": {
        "filter": (7.02, 0.33, 3.38, 0.06),
        "MCMC": (5.81, 0.31, 3.17, 0.05),
        "KBNN": (8.24, 0.69, 3.52, 0.09),
    },
    "yacht": {
        "filter": (2.35, 0.72, 2.34, 0.12),
        "MCMC": (0.47, 0.15, -0.32, 0.27),
        "KBNN": (4.23, 0.91, 3.06, 0.05),
    },
    "energy_cooling": {
        "filter": (3.31, 1.04, 2.61, 0.19),
        "MCMC": (0.62, 0.08, 0.81, 0.10),
        "KBNN": (3.42, 0.22, 3.36, 0.02),
    },
    "power": {
        "filter": (4.19, 0.09, 2.98, 0.04),
        "MCMC": (370.2, 23.3, 9.16, 1.15),
        "KBNN": (4.15, 0.09, 3.44, 0.16),
    },
    "kin8nm": {
        "filter": (0.10, 0.01, -0.83, 0.08),
        "MCMC": (0.07, 0.00, -1.17, 0.01),
        "KBNN": (0.17, 0.01, 0.04, 0.26),
    },
    "naval": {
        "filter": (0.01, 2e-4, -0.23, 1e-4),
        "MCMC": (2.5e-3, 5e-4, -3.56, 0.10),
        "KBNN": (0.04, 0.01, 1.64, 0.22),
    },
}

# Tuned MC dropout (Gal, 2018): RMSE / NLL on the standard splits. Protein has 100 units there.
DROPOUT = {
    "yacht": "0.67 / 1.25",
    "energy": "0.54 / 1.21",
    "concrete": "4.82 / 2.93",
    "wine": "0.62 / 0.93",
    "kin8nm": "0.08 / -1.14",
    "power": "4.01 / 2.80",
    "naval": "0.00 / -4.45",
    "protein": "4.27 / 2.87",
}


def uci_run(name: str, method: str, test_fraction: float, folder: Path | None, split: int) -> dict[str, float]:
    data = UCIDataModule(name, split, folder, test_fraction=test_fraction, seed=split)
    model, seconds = fit(method, data, split)
    return score(model, *data.splits.test) | {"seconds": seconds}


def _compare(runner: Runner, splits: dict[tuple[str, str], int], test_fraction: float) -> dict[tuple, list]:
    """The runs for each set and method, the slowest first."""
    if not runner.has("numpyro"):
        splits = {case: count for case, count in splits.items() if case[1] != "nuts"}
    if runner.quick:
        splits = {(name, method): 1 for name, method in splits if name not in (*LARGE, "wine") and method != "nuts"}
    cases = {(*case, test_fraction, runner.uci_dir): range(count) for case, count in splits.items() if count}
    slowest_first = dict(sorted(cases.items(), key=lambda item: (item[0][1] != "nuts", item[0][0] not in LARGE)))
    return {case[:2]: runs for case, runs in runner.map(uci_run, slowest_first).items()}


def table_one(runner: Runner) -> str:
    """Table I: six UCI sets, 80/20 splits"""
    methods = ["default", "passes", "kbnn", "nuts"]
    splits = {
        (name, method): 10
        if runner.full
        else (0 if name in LARGE else 1)
        if method == "nuts"
        else 3
        if name in LARGE
        else 10
        for name in PAPER
        for method in methods
    }
    results = _compare(runner, splits, 0.2)
    names, parts = [name for name in PAPER if (name, "default") in results], []
    for title, metric, offset in (("RMSE", "rmse", 0), ("NLL", "nll", 2)):
        header = [
            title,
            *(LABELS[method] for method in methods),
            *(f"Paper's {column}" for column in PAPER["yacht"]),
        ]
        rows = [
            [name]
            + [spread(results[name, method], metric) if (name, method) in results else "" for method in methods]
            + ["{:g} ± {:g}".format(*figures[offset : offset + 2]) for figures in PAPER[name].values()]
            for name in names
        ]
        parts.append(table(header, rows))
    return "\n".join([*parts, _costs(results, names, methods)])


def standard(runner: Runner) -> str:
    """The standard benchmark: eight UCI sets, 90/10 splits"""
    methods = ["default", "outputs", "accurate", "ekf", "nuts"]

    def count(name: str, method: str) -> int:
        if runner.full:
            return uci_files.SOURCES[name].splits if method != "nuts" or name not in LARGE else 1
        if method == "nuts":
            return 2 if name in ("yacht", "energy", "concrete") else 0
        if name == "protein":
            return 1
        if method == "ekf":
            return 1 if name in LARGE else 3
        return 20 if name not in LARGE else 2 if method == "default" else 5

    results = _compare(runner, {(name, method): count(name, method) for name in DROPOUT for method in methods}, 0.1)
    names = [name for name in DROPOUT if (name, "default") in results]

    def cells(name: str, cell: object) -> list[str]:
        return [
            name,
            *(cell(results[name, method]) if (name, method) in results else "" for method in methods),
        ]

    labels = [LABELS[method] for method in methods]
    same_splits = [
        [name, _errors(results[name, "accurate"][: len(results[name, "nuts"])]), _errors(results[name, "nuts"])]
        for name in names
        if (name, "nuts") in results
    ]
    return "\n".join(
        [
            table(
                ["RMSE / NLL", *labels, "MC dropout, published"],
                [[*cells(name, _errors), DROPOUT[name]] for name in names],
            ),
            table(["On NUTS' splits", LABELS["accurate"], "NUTS"], same_splits),
            table(
                ["Inside the 90 % interval", *labels],
                [cells(name, lambda runs: mean(runs, "coverage_90", ".1%")) for name in names],
            ),
            _costs(results, names, methods),
        ]
    )


def structures(runner: Runner) -> str:
    """Thinner covariances, and members"""
    methods, names = ["outputs", "layer", "low_rank", "diagonal", "passes", "members"], list(DROPOUT)[:-1]
    splits = {(name, m): 5 if name not in LARGE else int(m not in methods[-2:]) for name in names for m in methods}
    results = _compare(runner, splits, 0.1)
    rows = [
        [name, *(_errors(results[name, method]) if (name, method) in results else "" for method in methods)]
        for name in names
        if (name, "outputs") in results
    ]
    return table(["RMSE / NLL", "`full`", *(LABELS[method] for method in methods[1:])], rows)


def exact_settings(runner: Runner) -> str:
    """The paper's exact settings"""
    if runner.quick:
        return "Left out of --quick: each run takes minutes.\n"
    (yacht,) = runner.map(uci_run, {("yacht", "paper", 0.2, runner.uci_dir): range(3)}).values()
    (cubic,) = runner.map(cubic_run, {("paper", 640): range(1)}).values()
    published = "{:g} ± {:g} / {:g} ± {:g}".format(*PAPER["yacht"]["filter"])
    rows = [
        [name, spread(runs, "rmse"), spread(runs, "nll"), mean(runs, "seconds", ".0f"), note]
        for name, runs, note in (
            ("yacht, 3 splits", yacht, published),
            ("cubic, 1 seed", cubic, "close to MCMC"),
        )
    ]
    return table(["", "RMSE", "NLL", "Seconds", "Published RMSE / NLL"], rows)


def _errors(runs: list) -> str:
    return f"{mean(runs, 'rmse')} / {mean(runs, 'nll', '.2f')}"


def _costs(results: dict[tuple, list], names: list[str], methods: list[str]) -> str:
    def cell(runs: list | None) -> str:
        return f"{values(runs, 'seconds').mean():.1f} ({len(runs)})" if runs else ""

    rows = [[name, *(cell(results.get((name, method))) for method in methods)] for name in names]
    return table(["Seconds (splits run)", *(LABELS[method] for method in methods)], rows)
