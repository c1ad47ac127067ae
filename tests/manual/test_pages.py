"""The manual agrees with the code."""

import re
import runpy

import pytest

import jaxrm
from tests.manual.pages import ALL, ROOT


def test_the_config_reference_is_current_and_has_every_field():
    page = runpy.run_path(str(ROOT / "docs/config_reference.py"))["page"]()
    assert (ROOT / "docs/config.md").read_text() == page, "Run python docs/config_reference.py"
    assert set(re.findall(r"^\| `--(\S+)`", page, re.MULTILINE)) == set(jaxrm.Config().flatten())


def test_the_api_page_has_every_public_name():
    page = (ROOT / "docs/api.md").read_text()
    assert [name for name in jaxrm.__all__ if not re.search(rf"[`.]{name}\b", page)] == []


@pytest.mark.parametrize("page", ALL, ids=lambda page: page.name)
def test_settings_and_links_exist(page):
    text = page.read_text()
    assert set(re.findall(r"--([a-z]+\.[a-z_0-9]+)", text)) <= set(jaxrm.Config().flatten())
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", text):
        target = (page.parent / file if file else page).read_text()
        headings = re.findall(r"^#+ (.*)", target.lower(), re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings
        ]
