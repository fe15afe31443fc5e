"""The manual's links lead somewhere, the names that it uses exist, and its references are current."""

import functools
import importlib.util
import re
from dataclasses import fields

import pytest

import tiledsl as tile
from tests.docs import references
from tests.docs.pages import PAGES, ROOT, anchors, code_spans, links
from tiledsl import ops
from tiledsl.constraints import Constraints
from tiledsl.jit.options import Options
from tiledsl.targets import TARGETS

IGNORED = (ROOT / ".gitignore").read_text(encoding="utf-8").split()
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_links_lead_somewhere(page):
    for link in (link for link in links(page) if "://" not in link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_leads_to_every_page():
    assert {ROOT / link.partition("#")[0] for link in links(PAGES[0])} >= set(PAGES[1:])


@functools.cache
def source_paths():
    folders = (ROOT / name for name in ("tiledsl", "tests", "examples", "benchmarks"))
    return "".join(f"{path}{'/' * path.is_dir()}\n" for folder in folders for path in (folder, *folder.rglob("*")))


@each_page
def test_names_exist(page):
    for span in code_spans(page):
        for owner, name in re.findall(r"(?<![\w./])(tile|ops)\.(\w+)", span):
            assert hasattr({"tile": tile, "ops": ops}[owner], name), span
        if module := re.match(r"python -m ([\w.]+)", span):
            assert importlib.util.find_spec(module[1]), span
        if re.fullmatch(r"(\w+/)+(\w+\.(py|json|tile))?", span) and span not in IGNORED:
            assert f"/{span}\n" in source_paths(), span


@each_page
def test_references_are_current(page):
    text = page.read_text(encoding="utf-8")
    assert references.updated(text) == text, "run: python -m tests.docs"


def test_every_operation_option_target_and_folder_is_described():
    def text(name):
        return (ROOT / "docs" / name).read_text(encoding="utf-8")

    options = {field.name for field in (*fields(Options), *fields(Constraints))} - {"constraints"}
    folders = {path.parent.name for path in ROOT.glob("tiledsl/*/__init__.py")}
    assert [name for name in ops.__all__ if not re.search(rf"\b{name}[(`]", text("operations.md"))] == []
    assert [name for name in options if f"| `{name}` |" not in text("api.md") + text("plans.md")] == []
    assert [name for name in TARGETS if f"| `{name}` |" not in text("targets.md")] == []
    assert [name for name in folders if f"`{name}/`" not in text("architecture.md")] == []
