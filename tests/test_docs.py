"""The docs' Python examples run as they are written."""

import importlib
import re
from collections import defaultdict

import pytest

from tests.support import ROOT, assert_right

PAGES = sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.L1
@pytest.mark.smoke
def test_the_readmes_five_lines():
    code, names = examples("README.md")[0], {}
    assert len(code.strip().splitlines()) == 5
    exec(code, names)
    assert_right(names["y"], names["qx"], names["qw"].t(), names["sx"], names["sw"].t())


@pytest.mark.L1
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)])
def test_examples_run(page):
    for code in examples(page):
        if "diffusers" in code:
            pytest.importorskip("diffusers")
        exec(code, {})


@pytest.mark.parametrize("page", ["README.md", *PAGES])
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([^):#]+)[)#]", (ROOT / page).read_text()):
        assert ((ROOT / page).parent / target).exists(), target


def test_the_public_surface_is_listed():
    listed = defaultdict(set)
    table = re.findall(r"^\| `(twofold[\w.]*)` \|(.*?)\|", (ROOT / "docs/api.md").read_text(), re.M)
    for module, names in table:
        listed[module] |= set(re.findall(r"`(\w+)`", names))
    for name, names in listed.items():
        module = importlib.import_module(name)
        assert names <= vars(module).keys()
        assert names == set(getattr(module, "__all__", names))
