"""The manual's pages, and the blocks of code in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
ALL = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [text for name, text in fenced if name == language]


def steps(page):
    """For each shell block, its lines, and the output that the page shows right below it."""
    pattern = r"^```sh\n(.*?)^```\n(?:\n```(?:text|json)\n(.*?)^```)?"
    for block, shown in re.findall(pattern, page.read_text(), re.DOTALL | re.MULTILINE):
        yield [line for line in block.replace("\\\n", "").splitlines() if line.strip()], shown
