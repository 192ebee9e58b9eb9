"""The commands and their options. LightningCLI parses those of the commands that run a Trainer."""

import argparse
from collections.abc import Sequence
from importlib import import_module
from importlib.resources import files
from pathlib import Path
from typing import Any, NoReturn

_USUAL_OPTIONS = Path(__file__).with_name("usual_options.txt").read_text(encoding="utf-8")


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **options)

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)  # In place of a page of usage.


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
    # Loading the metadata takes as long as all the rest of a call for help.
    version = import_module("importlib.metadata").version("pgf_lightning") if "--version" in arguments else ""
    parser.add_argument("--version", action="version", version=version)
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
    for name, summary, output in (
        ("predict", "write a checkpoint's predictions for a table to a CSV file", Path("predictions.csv")),
        ("update", "absorb a table's rows into a checkpoint", None),
        ("query", "choose the rows of a table that are most worth labelling", Path("to_label.csv")),
    ):
        parser = commands.add_parser(name, help=summary, description=summary)
        parser.set_defaults(module="table_commands")
        add = parser.add_argument
        add("--ckpt_path", type=Path, required=True, help="the model")
        add("--data.path", dest="path", type=Path, required=name != "predict", help="the table")
        add("--output", type=Path, default=output, help=f"default: {output or 'the checkpoint itself'}")
        add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="default: a GPU if there is one")
        add("--data.na_values", dest="na_values", help='further cells that mean "missing"')
        add("--data.decimal", dest="decimal", help=". or , where the cells leave it open")
        add("--data.dayfirst", dest="dayfirst", type=_boolean, help="true or false, where the cells leave it open")
        add("--data.delimiter", dest="delimiter", help="by default it is detected")
        add("--data.encoding", dest="encoding", help="by default UTF-8")
        add("--data.sheet", dest="sheet", help="by default the first that is visible")
        if name == "predict":
            parser.epilog = "With --config in place of --data.path, it predicts that config's test rows."
            add("--level", type=float, default=0.9, help="the intervals' probability (default: 0.9)")
        elif name == "update":
            add("--data.shuffle", dest="shuffle", type=_boolean, help="true to absorb the rows in a random order")
            add("--again", action="store_true", help="absorb rows even if the model has had them before")
        else:
            add("--n", "-n", type=int, default=10, help="how many rows (default: 10)")
            add("--method", default="expected", help="expected (the default), epig, bald or random")


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"expected true or false, not {text!r}")
    return text.lower() == "true"
