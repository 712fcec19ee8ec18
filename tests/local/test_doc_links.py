"""Every relative link in the docs, and every page that the source names, leads somewhere."""

import re

import pytest
from documents import PAGES, ROOT, prose


def anchors(page):
    """As GitHub makes them from the headings."""
    found = set()
    for heading in re.findall(r"^#+ (.*)", prose(page), re.MULTILINE):
        first = anchor = re.sub(r"[^\w -]", "", re.sub(r"\]\(.*?\)", "", heading).lower()).replace(" ", "-")
        repeats = 0
        while anchor in found:
            anchor = f"{first}-{(repeats := repeats + 1)}"
        found.add(anchor)
    return found


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
    return [target for target in targets if not re.match(r"\w+:", target)]


def resolves(link, source):
    path, _, anchor = link.partition("#")
    target = source.parent / path if path else source
    return target.exists() and (not anchor or (target.suffix == ".md" and anchor in anchors(target)))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_of_a_page(page):
    assert [link for link in links(page) if not resolves(link, page)] == []


def test_pages_that_the_source_names():
    named = {
        link
        for folder in ("deepspeed_ext", "examples", "benchmarks")
        for source in (ROOT / folder).rglob("*.py")
        for link in re.findall(r"\b(?:docs/[\w-]+|README)\.md(?:#[\w-]+)?", source.read_text())
    }
    assert named and [link for link in named if not resolves(link, ROOT / "README.md")] == []


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# One `zero_grad()`, twice\n# Same\n# Same\n```sh\n# comment\n```\n"
        "[a](#one-zero_grad-twice) [`b`](page.md#same-1) [c](#comment) [d](gone.md) `f[0](x)` [e](https://a.invalid)"
    )
    assert [link for link in links(page) if not resolves(link, page)] == ["#comment", "gone.md"]
