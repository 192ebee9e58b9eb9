"""The cases by name, and the targets as figures over their seconds t and gigabytes m."""

from collections.abc import Callable
from typing import Any

from . import peers, product

PLAIN, DEFAULT, OUTPUTS = "Algorithm 1, written plainly", "`Trainer.fit`, default", "`Trainer.fit`, `outputs`"
CALLBACKS, DYNAMAX = "`Trainer.fit`, default: its callbacks", "dynamax's EKF"
JITTED, UPDATE, REGRESSOR = "Jitted EKF, {:,} weights", "`update`, {:,} weights", "`PGFRegressor.fit`, {:,} weights"
NUTS, REPLAY = "NUTS, {}", "`Trainer.fit`, 10 epochs, {}"
LOW_RANK, CSV = "`update`, `low_rank`, {:,} weights", "`Trainer.fit`, a CSV file of {:,} rows"
SAMPLED, MILLION = "Predicting with 25,000 weight samples", "`predict`, 1,000,000 rows, `{}`"
QUERY, BRUTE, WIDE = "`query`, 1,000 rows", "Conditioning on each of 1,000 rows", "`query`, 5 of 50,000 rows"
HELP = "`pgf --help`"
EACH_ROW, MEMBERS = "`update`, 500 weights, a call for each row", "`update`, 500 weights, 16 members"
DIGITS, HEAD = "`update`, 10 classes of digits", "`update`, a linear head on 384 features with 20 classes"
HEAD_LOSS = "The head's log loss over logistic regression's"
STREAM, SLOWEST = "`update`, a stream of {:,} rows", "`update`, 200,000 rows: the slowest call of 100"
REMEMBERING = "{}, with the memory"
# The name, and the bound in gigabytes.
COSTLY = {
    "levels": ("`PGFRegressor.fit`, 5,000 rows of 500 columns with 30 levels", 2),
    "classes": ("`PGFClassifier.fit`, 5,000 rows of 100 classes", 2),
    "rows": ("`PGFRegressor.fit`, 1,000,000 rows of 10 columns", 1),
}
NO_MEMORY = {"memory": 0}  # The filter's own targets are for the filter alone.
RELEASE = "b643896"
BEFORE = f"{{}}, at {RELEASE}"
SETS, SUBSPACES, SIZES = ("yacht", "energy", "concrete"), ("activations", "outputs"), (500, 3000)


def _outputs(weights: int, **settings: Any) -> dict[str, Any]:
    return {"hidden": [weights // 10], "subspace": "outputs", **NO_MEMORY, **settings}


# The name: what the time is for, the function, and its arguments.
CASES: dict[str, tuple[Any, ...]] = {
    **{f"Matrix product, {dtype}": ("10⁹ operations", peers.matrix_product, dtype) for dtype in ("float32", "float64")},
    PLAIN: ("row", peers.algorithm1),
    DEFAULT: ("row", product.trainer_fit, NO_MEMORY),
    REMEMBERING.format(DEFAULT): ("row", product.trainer_fit, {}),
    CALLBACKS: ("row", product.callbacks),
    OUTPUTS: ("row", product.trainer_fit, {"subspace": "outputs", **NO_MEMORY}),
    REMEMBERING.format(OUTPUTS): ("row", product.trainer_fit, {"subspace": "outputs"}),
    DYNAMAX: ("row", peers.dynamax_ekf),
    JITTED.format(500): ("row", peers.jitted_ekf, 50, 5000),
    UPDATE.format(500): ("row", product.update, 5000, 5000, _outputs(500)),
    REGRESSOR.format(500): ("row and epoch", product.regressor, 5000, 50, 3),
    JITTED.format(3000): ("row", peers.jitted_ekf, 300, 200),
    UPDATE.format(3000): ("row", product.update, 500, 500, _outputs(3000)),
    REGRESSOR.format(3000): ("row and epoch", product.regressor, 5000, 300, 2),
    EACH_ROW: ("row", product.update, 1000, 1, _outputs(500)),
    STREAM.format(200_000): ("row", product.stream, 200_000, _outputs(500)),
    **{
        REMEMBERING.format(STREAM.format(rows)): ("row", product.stream, rows, _outputs(500, memory=4096))
        for rows in (1000, 20_000, 200_000)
    },
    REMEMBERING.format(SLOWEST): ("call", product.stream, 200_000, _outputs(500, memory=4096), True),
    MEMBERS: ("row", product.update, 500, 500, _outputs(500, members=16)),
    '`update`, 500 weights, `process_noise="auto"`': (
        "row",
        product.update,
        2000,
        2000,
        _outputs(500, process_noise="auto"),
    ),
    **{
        LOW_RANK.format(size): ("row", product.update, 128, 128, _outputs(size, covariance="low_rank"))
        for size in (25_000, 100_000, 400_000)
    },
    "`update`, `diagonal`, 100,000 weights": (
        "row",
        product.update,
        128,
        128,
        _outputs(100_000, covariance="diagonal"),
    ),
    "`PGFClassifier.fit`, 500 weights": ("row and epoch", product.classifier),
    **{name: ("fit", product.costly_table, kind) for kind, (name, _) in COSTLY.items()},
    **{REPLAY.format(name): ("fit", product.replay, name, NO_MEMORY) for name in SETS},
    REMEMBERING.format(REPLAY.format("concrete")): ("fit", product.replay, "concrete", {}),
    REPLAY.format("protein"): ("fit", product.replay, "protein", NO_MEMORY, 1),
    DIGITS: ("row", product.digits, NO_MEMORY),
    REMEMBERING.format(DIGITS): ("row", product.digits, {}),
    f"{DIGITS}, `full`": ("row", product.digits, {"covariance": "full", **NO_MEMORY}),
    HEAD: ("row", product.head),
    HEAD_LOSS: ("1,000 of the latter", product.head_log_loss),
    **{NUTS.format(name): ("fit", peers.nuts, name) for name in SETS},
    **{f"Reading a CSV file of {rows:,} rows": ("row", product.table_reading, rows) for rows in (1000, 200_000)},
    **{CSV.format(rows): ("row", product.table_fit, rows) for rows in (20_000, 200_000)},
    SAMPLED: ("row", peers.sampled_prediction, False),
    f"{SAMPLED}, tuned": ("row", peers.sampled_prediction, True),
    **{MILLION.format(name): ("row", product.predict, name, 1_000_000) for name in SUBSPACES},
    **{f"`predict`, one row, `{name}`": ("call", product.predict, name, 1) for name in SUBSPACES},
    QUERY: ("call", product.look_ahead, 1000),
    BRUTE: ("call", product.look_ahead, 1000, True),
    WIDE: ("call", product.look_ahead, 50_000),
    "LCD set of 2,048 points in 101 dimensions": ("call", product.lcd, 101, 2048),
    "LCD set of 256 points in 10 dimensions": ("call", product.lcd, 10, 256),
    **{f"Saving and loading {size:,} weights": ("call", product.checkpoint, size // 10) for size in SIZES},
    HELP: ("call", product.command, "--help"),
    "`pgf fit --config cubic --trainer.max_steps 1`": ("call", product.command, "fit -c cubic --trainer.max_steps 1"),
    "`pgf predict`, 100,000 rows": ("call", product.predict_command, 100_000),
}

# How many times as fast as at the release each of these must be. They are measured there straight afterwards.
SPEEDUPS = {EACH_ROW: 1, OUTPUTS: 1, REPLAY.format("concrete"): 4, REPLAY.format("protein"): 4, DIGITS: 5, MEMBERS: 3}
CASES = {each: case for name, case in CASES.items() for each in [name, *[BEFORE.format(name)] * (name in SPEEDUPS)]}
CLOSE = {JITTED.format(500), UPDATE.format(500)} | {
    each for name in (EACH_ROW, REPLAY.format("concrete"), MEMBERS) for each in (name, BEFORE.format(name))
}

Figure = Callable[[dict[str, float], dict[str, float]], float]


def _ratio(slow: str, fast: str) -> Figure:
    return lambda t, m: t[slow] / t[fast]


def _seconds(name: str) -> Figure:
    return lambda t, m: t[name]


def _memory(*names: str) -> Figure:
    return lambda t, m: max(m[name] for name in names)


_SHORT, _LONG = (REMEMBERING.format(STREAM.format(rows)) for rows in (20_000, 200_000))
TARGETS: list[tuple[str, Figure, str, float]] = [
    ("Default: times as fast as Algorithm 1", _ratio(PLAIN, DEFAULT), "≥", 250),
    ("Default: GB", _memory(DEFAULT), "≤", 1),
    ("Default: the callbacks' share", _ratio(CALLBACKS, DEFAULT), "≤", 0.15),
    ("`outputs`: times as fast as Algorithm 1", _ratio(PLAIN, OUTPUTS), "≥", 1200),
    ("`outputs`: times as fast as dynamax", _ratio(DYNAMAX, OUTPUTS), "≥", 20),
    *(
        (f"{case.format(size)}: time over the jitted EKF's", _ratio(case.format(size), JITTED.format(size)), "≤", bound)
        for case, bounds in ((UPDATE, (0.5, 0.33)), (REGRESSOR, (2, 0.5)))
        for size, bound in zip(SIZES, bounds, strict=True)
    ),
    *(
        (f"{name}: times as fast as {RELEASE}", _ratio(BEFORE.format(name), name), "≥", n)
        for name, n in SPEEDUPS.items()
    ),
    ("200,000 rows: time with the memory over without", _ratio(_LONG, STREAM.format(200_000)), "≤", 2),
    ("With the memory, 200,000 rows over 20,000: time for a row", _ratio(_LONG, _SHORT), "≤", 1.2),
    ("With the memory, 200,000 rows over 20,000: GB", lambda t, m: m[_LONG] / m[_SHORT], "≤", 1.2),
    *((f"{name}: seconds", _seconds(name), "≤", 120) for name, _ in COSTLY.values()),
    *((f"{name}: GB", _memory(name), "≤", bound) for name, bound in COSTLY.values()),
    ("The head: milliseconds for a row", lambda t, m: 1000 * t[HEAD], "≤", 5),
    ("The head: GB", _memory(HEAD), "≤", 1),
    (HEAD_LOSS, lambda t, m: t[HEAD_LOSS], "≤", 1.1),
    *((f"10 epochs, {s}: times as fast as NUTS", _ratio(NUTS.format(s), REPLAY.format(s)), "≥", 10) for s in SETS),
    *(
        (f"`predict`, `{s}`: times as fast as 25,000 samples", _ratio(SAMPLED, MILLION.format(s)), "≥", 100)
        for s in SUBSPACES
    ),
    ("`predict`, 1,000,000 rows: GB", _memory(*map(MILLION.format, SUBSPACES)), "≤", 1.5),
    ("`low_rank`, 100,000 weights: GB", _memory(LOW_RANK.format(100_000)), "≤", 2),
    # Both are too large for the cache, as 25,000 weights are not.
    ("`low_rank`: time, 400,000 over 100,000", _ratio(LOW_RANK.format(400_000), LOW_RANK.format(100_000)), "≤", 5),
    ("200,000 rows over 20,000: time for a row", _ratio(CSV.format(200_000), CSV.format(20_000)), "≤", 1.2),
    ("200,000 rows over 20,000: memory", lambda t, m: m[CSV.format(200_000)] / m[CSV.format(20_000)], "≤", 1.2),
    ("`query`, 1,000 rows: seconds", lambda t, m: t[QUERY], "≤", 1),
    ("`query`: times as fast as conditioning", _ratio(BRUTE, QUERY), "≥", 100),
    ("`query`, 50,000 rows: GB", _memory(WIDE), "≤", 2),
    ("`pgf --help`: seconds", lambda t, m: t[HELP], "≤", 1),
]
