"""The manual's code runs, its links lead somewhere, and the examples do what they say."""

import pathlib
import re
import runpy
import subprocess
import sys

import jax
import pytest

ROOT = pathlib.Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}


def code_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


# The reference's blocks are signatures. test_api_reference.py runs its examples.
@pytest.mark.parametrize("page", [page for page in PAGES if code_blocks(page) and page != "api.md"])
def test_code_runs(page, request):
    if jax.default_backend() != "cpu":
        pytest.skip("the manual's meshes are written for eight CPU devices")
    namespace = {"__name__": "__main__"}
    for block in code_blocks(page):
        if "ibm-granite/" in block:
            request.getfixturevalue("checkpoint")
        exec(compile(block, page, "exec"), namespace)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    for file, anchor in re.findall(
        r"\]\((?!https?:)([\w./]*)#?([\w-]*)\)", PAGES[page].read_text()
    ):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_quickstart(capsys):
    runpy.run_path(str(ROOT / "examples/quickstart.py"), run_name="__main__")
    assert 1 < float(re.search(r"is ([\d.]+)% from unquantised", capsys.readouterr().out)[1]) < 9


def test_the_expert_parallel_example():
    printed = subprocess.check_output(
        [sys.executable, ROOT / "examples/expert_parallel.py"], text=True
    )
    assert re.search(r"collectives: (the same bits|within 0\.\d+%)", printed)
    assert "Inside the kernel: the same bits as one device" in printed
