"""The `pgf` command. This file imports nothing heavy, so that help comes at once."""

import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module, metadata
from importlib.resources import files
from pathlib import Path

# Each command's module, and its line in the help.
_COMMANDS = {
    "fit": ("trainer_commands", "train, then report the test metrics"),
    "validate": ("trainer_commands", "score a checkpoint on the validation rows"),
    "test": ("trainer_commands", "score a checkpoint on the test rows"),
    "predict": ("table_commands", "write a checkpoint's predictions for a table to a CSV file"),
    "update": ("table_commands", "absorb a table's rows into a checkpoint"),
    "query": ("table_commands", "choose the rows of a table that are most worth labelling"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    command, *options = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(metadata.version("pgf_lightning") if command == "--version" else _help())
        return 0
    try:
        if command not in _COMMANDS:
            raise ValueError(f"unknown command {command!r}. The commands are {', '.join(_COMMANDS)}")
        options = _with_config_paths(options)
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"pgf: warning: {message}", file=sys.stderr)
            import_module(f"{__name__}.{_COMMANDS[command][0]}").run(command, options)
    except (ValueError, OSError) as error:
        if os.environ.get("PGF_TRACEBACK"):
            raise
        print("pgf: error:", " ".join(str(error).split()), file=sys.stderr)
        return 2
    return 0


def _packaged_configs() -> dict[str, str]:
    paths = sorted(map(str, files("pgf_lightning.configs").iterdir()))
    return {Path(path).stem: path for path in paths if path.endswith(".yaml")}


def _with_config_paths(options: list[str]) -> list[str]:
    """Replace the names of packaged configs by their paths. A file of that name comes first."""
    words = [
        word for option in options for word in (option.split("=", 1) if option.startswith("--config=") else [option])
    ]
    packaged = _packaged_configs()
    for index, name in enumerate(words[1:], start=1):
        if words[index - 1] in ("-c", "--config") and not Path(name).is_file():
            if name not in packaged:
                raise ValueError(f"config {name!r} is neither a file nor one of {', '.join(packaged)}")
            words[index] = packaged[name]
    return words


def _help() -> str:
    commands = "\n".join(f"  {name:<10}{summary}" for name, (_, summary) in _COMMANDS.items())
    return (
        "usage: pgf COMMAND [--config NAME_OR_FILE ...] [options]\n\n"
        "Bayesian neural networks that learn from a stream.\n\n"
        f"commands:\n{commands}\n\n"
        f"packaged configs: {', '.join(_packaged_configs())}\n\n"
        "Try `pgf fit --config cubic`. `pgf COMMAND --help` lists a command's options."
    )
