"""The docs' examples run, as do those of the last release, and their links lead somewhere."""

import doctest
import re
import shlex
import shutil
from importlib import import_module

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT

from pgf_lightning.cli import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RELEASED = (ROOT / "tests" / "data" / "examples-0.1.0.md").read_text(encoding="utf-8").split("\n## ")[1:]


def examples(text):
    """A page's commands, and its Python as one program."""
    blocks = re.findall(r"^```(sh|python)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    lines = [line for kind, block in blocks if kind == "sh" for line in block.splitlines() if line.startswith("pgf ")]
    return tuple(lines), "\n".join(block for kind, block in blocks if kind == "python")


# Those that are still as they were released run once.
EXAMPLES = {examples(text): f"0.1.0 {text.split()[0]}" for text in RELEASED}
EXAMPLES |= {examples(page.read_text(encoding="utf-8")): page.name for page in PAGES}
del EXAMPLES[(), ""]


@pytest.fixture
def _houses():
    random = np.random.default_rng(0)
    houses = pd.DataFrame({"area": random.uniform(40, 200, 120).round(1), "town": random.choice(["Ely", "Rye"], 120)})
    houses["price"] = (3 * houses["area"] + 50 * (houses["town"] == "Rye") + random.normal(0, 10, 120)).round(1)
    houses[:80].to_csv("houses.csv", index=False)
    houses[80:100].to_csv("sold.csv", index=False)
    houses[100:].drop(columns="price").to_csv("new.csv", index=False)


@pytest.mark.usefixtures("_houses")
@pytest.mark.filterwarnings("ignore:`max_epochs` was not set")
@pytest.mark.parametrize(("commands", "program"), list(EXAMPLES), ids=list(EXAMPLES.values()))
def test_examples_run(commands, program):
    for line in commands:
        assert main(shlex.split(line, comments=True)[1:]) == 0, line
    shutil.rmtree("lightning_logs", ignore_errors=True)
    exec(program, {"__name__": "example"})


def test_the_docstrings_examples_give_what_they_show():
    sources = [*(ROOT / "pgf_lightning").rglob("*.py"), *(ROOT / "datamodules").glob("*.py")]
    names = [path.relative_to(ROOT).with_suffix("").parts for path in sources if ">>>" in path.read_text("utf-8")]
    modules = [import_module("pgf_lightning." + ".".join(name).removeprefix("pgf_lightning.")) for name in names]
    results = [doctest.testmod(module) for module in modules]
    assert results
    assert all(result.attempted and not result.failed for result in results)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.is_file(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
