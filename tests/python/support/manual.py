"""The manual's recipes, so that tests run them as they are written."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[3] / "docs"


def recipe(page, containing):
    blocks = re.findall(r"```\w+\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    (block,) = (block for block in blocks if containing in block)
    return block


def run_recipe(page, containing, **names):
    """Returns the names that it leaves."""
    exec(recipe(page, containing), names)
    return names
