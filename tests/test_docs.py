"""Runs each page's Python blocks, in order, as one job. A text block is output that it prints."""

import importlib.util
import os
import re

import pytest
from jobs import TESTS, run_script

PAGES = [TESTS.parent / "README.md", *sorted(TESTS.parent.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_the_snippets_run(page):
    source = "\n".join(blocks(page, "python"))
    if "import torch" in source and not importlib.util.find_spec("torch"):
        pytest.skip("needs torch")
    env = {"MPICOLL_TIMEOUT": "30"}
    if "cupy" in source:
        env["PYTHONPATH"] = os.pathsep.join(
            [str(TESTS / "gpu/double"), os.getenv("PYTHONPATH", "")]
        )
    job = run_script(source, ranks=2, env=env)
    assert job.returncode == 0, job
    for output in blocks(page, "text"):
        assert output in job.stdout, job


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
