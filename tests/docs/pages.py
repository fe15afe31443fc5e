"""The manual as data: its pages, and their examples, headings and links."""

import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


@dataclass
class Example:
    """A fenced block. The words after its language are `marks`, and a `text` block that follows is its `output`."""

    page: Path
    lines: range
    """Those between the fences, from 0."""
    language: str
    marks: dict[str, str]
    text: str
    output: "Example | None" = None

    @property
    def place(self):
        return f"{self.page.name}:{self.lines.start}"


def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def examples(page):
    """A block without a language is a picture, and is left out."""
    found = []
    for token in _tokens(page):
        if token.type == "fence" and token.info:
            language, *words = token.info.split()
            marks = dict(word.partition("=")[::2] for word in words)
            block = Example(page, range(token.map[0] + 1, token.map[1] - 1), language, marks, token.content)
            if language == "text":
                assert found and not found[-1].output, f"{block.place} is the output of nothing"
                found[-1].output = block
            else:
                found.append(block)
    return found


def _inline(page, kind):
    return [child for token in _tokens(page) for child in token.children or () if child.type == kind]


def links(page):
    targets = [link.attrs["href"] for link in _inline(page, "link_open")]
    return targets + [image.attrs["src"] for image in _inline(page, "image")]


def code_spans(page):
    return [span.content for span in _inline(page, "code_inline")]


def code(page):
    """The code spans and the examples, without outputs and pictures."""
    fences = (token for token in _tokens(page) if token.type == "fence" and token.info not in ("", "text"))
    return [*code_spans(page), *(token.content for token in fences)]


def anchors(page):
    """The names that GitHub gives to the headings."""
    tokens = _tokens(page)
    titles = (tokens[n + 1].content for n, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in titles}
