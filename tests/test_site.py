"""`make docs` builds the real manual in CI. This builds a small one in the same way, with faults in it."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

PAGES = {
    "README.md": "# Overview\n\n[page](docs/lost.md) [anchor](docs/page.md#lost) [sound](docs/page.md#a-section)",
    "CONTRIBUTING.md": "# Contributing\n\n[source](examples/lost.py) [sound](examples/network.py)",
    "docs/page.md": "# A page\n\n## A section\n\n[anchor](#mislaid) ![picture](lost.png) [sound](../README.md)",
}
CONFIG = "INHERIT: real.yml\nnav: [README.md, CONTRIBUTING.md, docs/page.md]\n"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The folder, and the finished build."""
    folder = tmp_path_factory.mktemp("manual")
    for name in ("docs/site", "examples"):
        shutil.copytree(ROOT / name, folder / name)
    shutil.copy(ROOT / "mkdocs.yml", folder / "real.yml")
    for name, text in {**PAGES, "mkdocs.yml": CONFIG}.items():
        (folder / name).write_text(text)
    build = subprocess.run([sys.executable, "-m", "mkdocs", "build"], cwd=folder, capture_output=True, text=True)
    return folder / "build/site", build


def test_each_broken_link_and_anchor_fails_the_build(site):
    _, build = site
    assert build.returncode != 0
    assert set(re.findall(r"WARNING.* '(.+?)' contains a link '(.+?)'", build.stderr)) == {
        ("README.md", "docs/lost.md"),
        ("README.md", "docs/page.md#lost"),
        ("CONTRIBUTING.md", "examples/lost.py"),
        ("docs/page.md", "#mislaid"),
        ("docs/page.md", "lost.png"),
    }


def test_a_page_loads_nothing_from_another_host(site):
    folder, _ = site
    loaded = re.findall(r'<(?:link|script|img)\b[^>]* (?:href|src)="(.*?)"', (folder / "index.html").read_text())
    assert loaded
    assert [address for address in loaded if "//" in address] == []
