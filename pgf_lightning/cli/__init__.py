"""The `pgf` command. Nothing heavy is imported until the arguments are parsed, so that help comes at once."""

import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from pgf_lightning.cli.parser import parse


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line, by default the program's own. Returns the exit status."""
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
