"""The `pgf` command. Nothing heavy is imported until the arguments are parsed, so that help comes at once."""

import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from pgf_lightning.cli.parser import parse


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default the program's own. Returns the exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A console's encoding may lack a letter of a column's name.
            stream.reconfigure(errors="backslashreplace")
    try:
        options, others = parse((sys.argv[1:] if arguments is None else arguments) or ["--help"])
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"pgf: warning: {message}", file=sys.stderr)
            import_module(f"{__name__}.{options.module}").run(options, others)
    except (ValueError, OSError) as error:
        if os.environ.get("PGF_TRACEBACK"):
            raise
        print("pgf: error:", " ".join(str(error).split()), file=sys.stderr)
        return 2
    except SystemExit as stop:
        if stop.code:
            raise
    return 0
