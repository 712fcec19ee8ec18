"""Finds the Markdown pages, and tells their code from their prose."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
_FENCED = re.compile(r"^(?P<indent> *)```(?P<language>\w*)\n(?P<code>.*?)^ *```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    page: Path
    line: int  # of the opening fence
    code: str


def blocks(page, language):
    text = page.read_text()
    return [
        Block(page, text.count("\n", 0, found.start()) + 1, re.sub(f"(?m)^{found['indent']}", "", found["code"]))
        for found in _FENCED.finditer(text)
        if found["language"] == language
    ]


def prose(page):
    return _FENCED.sub("", page.read_text())
