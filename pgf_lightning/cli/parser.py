"""The commands and their options. LightningCLI parses those of the commands that run a Trainer."""

import argparse
from collections.abc import Sequence
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any, NoReturn

_USUAL_OPTIONS = """
configs:
  --config NAME_OR_FILE     later ones override earlier ones
                            data: table, cubic, moons, moons_rotating, uci, active
                            overlays: accurate, paper, wandb
  --print_config            show the settings that result, and stop
  --ckpt_path FILE          the checkpoint to resume or to score

your own table, with --config table:
  --data.path FILE          CSV, TSV, Excel or Parquet
  --data.target NAME        by default the last column
  --data.ignore LIST        columns to leave out, such as '[id, note]'
  --data.categorical LIST   numeric codes to treat as categories
  --data.test_fraction X    the share of rows held out for scoring (0.1)
  --data.shuffle BOOL       false for a time series

model:
  --model.hidden LIST       units in each hidden layer, such as '[50]'
  --model.likelihood NAME   gaussian, student_t, heteroscedastic, poisson,
                            bernoulli or categorical
  --model.subspace NAME     outputs (fastest), activations or weights
  --model.members N         filters to average
  --model.process_noise X   to follow drift, such as 1e-5

training:
  --trainer.max_epochs N    passes over the rows
  --trainer.default_root_dir FOLDER
                            where logs and checkpoints go

--data.help CLASS lists a DataModule's options, as in --data.help TableDataModule.
"""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **options)

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)  # In place of a page of usage.


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:
        from importlib.metadata import version  # It takes as long to load as all the rest.

        print(version("pgf_lightning"))
        parser.exit()


def parse(arguments: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """The options that are declared here, and the others, with packaged configs' names replaced by their paths."""
    paths = sorted(map(str, files("pgf_lightning.configs").iterdir()))
    configs = {Path(path).stem: path for path in paths if path.endswith(".yaml")}
    parser = _Parser(
        prog="pgf",
        description="Bayesian neural networks that learn from a stream.",
        epilog=f"packaged configs: {', '.join(configs)}\n\n"
        "Try `pgf fit --config cubic`. `pgf COMMAND --help` lists a command's options.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in (
        ("fit", "train, then report the test metrics"),
        ("validate", "score a checkpoint on the validation rows"),
        ("test", "score a checkpoint on the test rows"),
    ):
        usage = f"pgf {name} --config NAME_OR_FILE [options]"
        command = commands.add_parser(name, help=summary, description=summary, usage=usage, epilog=_USUAL_OPTIONS)
        command.add_argument("--help-all", action="store_true", help="list every option")
        command.set_defaults(module="trainer_commands")
    _add_table_commands(commands)
    options, others = parser.parse_known_args(arguments)

    others = [part for word in others for part in (word.split("=", 1) if word.startswith("--config=") else [word])]
    for index, name in enumerate(others[1:], start=1):
        if others[index - 1] in ("-c", "--config") and not Path(name).is_file():
            if name not in configs:
                raise ValueError(f"config {name!r} is neither a file nor one of {', '.join(configs)}")
            others[index] = configs[name]
    return options, others


def _add_table_commands(commands: Any) -> None:
    add = partial(_table_command, commands)
    predict = add("predict", "write a checkpoint's predictions for a table to a CSV file", Path("predictions.csv"))
    predict.epilog = "With --config in place of --data.path, it predicts that config's test rows."
    predict.add_argument("--level", type=float, default=0.9, help="the intervals' probability (default: 0.9)")
    update = add("update", "absorb a table's rows into a checkpoint", None)
    update.add_argument("--data.shuffle", dest="shuffle", type=_boolean, help="true if the table is sorted")
    update.add_argument("--again", action="store_true", help="absorb rows even if the model has had them before")
    query = add("query", "choose the rows of a table that are most worth labelling", Path("to_label.csv"))
    query.add_argument("--n", "-n", type=int, default=10, help="how many rows (default: 10)")
    query.add_argument("--method", default="expected", help="expected (the default), epig, bald or random")


def _table_command(commands: Any, name: str, summary: str, output: Path | None) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(module="table_commands")
    parser.add_argument("--ckpt_path", type=Path, required=True, help="the model")
    parser.add_argument("--data.path", dest="path", type=Path, required=name != "predict", help="the table")
    parser.add_argument("--output", type=Path, default=output, help=f"default: {output or 'the checkpoint itself'}")
    for option, kind, meaning in (
        ("na_values", str, 'further cells that mean "missing"'),
        ("decimal", str, ". or , where the cells leave it open"),
        ("dayfirst", _boolean, "true or false, where the cells leave it open"),
        ("delimiter", str, "by default it is detected"),
        ("encoding", str, "by default UTF-8"),
        ("sheet", str, "by default the first"),
    ):
        parser.add_argument(f"--data.{option}", dest=option, type=kind, help=meaning)
    return parser


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"expected true or false, not {text!r}")
    return text.lower() == "true"
