"""The manual's examples are run, and its links followed."""

import os
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


def test_the_first_payment_prints_the_balance_that_the_page_shows(site):
    variables = {"URL": site.server.url, "ADMIN_KEY": site.admin_key, "no_proxy": "127.0.0.1"}
    command = ["sh", "-ec", block("docs/api.md", "sh")]

    output = subprocess.check_output(command, env=os.environ | variables, text=True)

    assert output.endswith(block("docs/api.md", "json").strip())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[2:] if f"docs/{page.name}" not in readme] == []
