"""The manual's code runs, page by page, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))


@pytest.mark.parametrize("page", [*filter(code_of, PAGES)], ids=lambda page: page.name)
def test_code_blocks(page, tmp_path):
    (tmp_path / "page.py").write_text(code_of(page))
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_links():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)# ]+)[)#]", page.read_text())]
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
    assert {page.name for page in PAGES[1:]} <= {Path(link).name for page, link in links if page is PAGES[0]}
