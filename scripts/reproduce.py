"""Regenerate the figures and tables of docs/reproduction.md and docs/quality.md.

Finished runs are kept in the output folder, so an interrupted call picks up where it stopped. Delete the
folder after changing the code.
"""

import argparse
import os
from pathlib import Path

from experiments import EXPERIMENTS
from experiments.runner import Runner


def main() -> None:
    listing = "\n".join(f"  {name:<14}{function.__doc__.splitlines()[0]}" for name, function in EXPERIMENTS.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"experiments:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("names", nargs="*", metavar="EXPERIMENT", help="by default, all")
    parser.add_argument("--quick", action="store_true", help="few seeds, small sets and short chains")
    parser.add_argument("--full", action="store_true", help="every split of the large sets, and NUTS on all of them")
    parser.add_argument("--data_dir", type=Path, help="holds uci/, and streams/ and tables/ for those experiments")
    parser.add_argument("--output", type=Path, default=Path("runs/reproduce"), help="default: %(default)s")
    parser.add_argument("--workers", type=int, default=os.cpu_count(), help="processes, of one thread each")
    options = parser.parse_args()
    if unknown := set(options.names) - set(EXPERIMENTS):
        parser.error(f"unknown experiments: {', '.join(sorted(unknown))}")
    with Runner(options.output, options.data_dir, options.workers, options.quick, options.full) as runner:
        for name in options.names or EXPERIMENTS:
            report = f"## {EXPERIMENTS[name].__doc__.splitlines()[0]}\n\n{EXPERIMENTS[name](runner)}\n"
            (runner.folder / f"{name}.md").write_text(report, encoding="utf-8")
            print(report, flush=True)
    print(f"Figures and tables are in {runner.folder}")


if __name__ == "__main__":
    main()
