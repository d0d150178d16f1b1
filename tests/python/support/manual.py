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


_COLUMNS = ("llama", "qwen3_moe", "granitemoe", "gpt_oss", "llama4_text", "diffusers", "comfyui")
_READERS = {"T": "transformers", "V": "vLLM", "S": "SGLang", "D": "diffusers", "C": "ComfyUI"}


def readers_by_the_manual(kind):
    """For the options of each row that can be written for this kind, who else reads the result."""
    section = (DOCS / "models.md").read_text().partition("## Who reads what")[2]
    rows = [line.split("|")[1:-1] for line in section.splitlines() if re.match(r"\| `\w", line)]
    cells = {re.search("`(.*?)`", row[0])[1]: row[1 + _COLUMNS.index(kind)] for row in rows}
    return {
        options: [_READERS[letter] for letter in re.findall(r"\b[A-Z]\b", cell)]
        for options, cell in cells.items()
        if cell.strip()
    }
