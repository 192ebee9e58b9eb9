"""The docs' examples run, and their links lead somewhere."""

import re
import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT

from pgf_lightning.cli import main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def commands(page):
    return [line for block in blocks(page, "sh") for line in block.splitlines() if line.startswith("pgf ")]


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
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python") or commands(page)], ids=lambda p: p.name
)
def test_examples_run(page):
    for line in commands(page):
        assert main(shlex.split(line, comments=True)[1:]) == 0, line
    shutil.rmtree("lightning_logs", ignore_errors=True)
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {"__name__": "example"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.is_file(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
