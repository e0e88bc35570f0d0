"""The manual's code runs, and the examples do what they say. `make docs` checks its links."""

import doctest
import pathlib
import re
import runpy
import subprocess
import sys

import jax
import pytest
from support import public_api

ROOT = pathlib.Path(__file__).parents[1]
OUTSIDE_THE_SITE = ("README.md", "CONTRIBUTING.md")
PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))]
TUTORIAL = "docs/tutorial.md"

# These read or write a checkpoint, or change the table of families. tests/checkpoints covers them.
LEFT_OUT = re.compile(r"Qwen/|ibm-granite/|save_moe|register_family")
WITH_EXAMPLES = {
    name: (module, value.__doc__)
    for module, name, value in public_api.public_objects()
    if ">>>" in (value.__doc__ or "") and not LEFT_OUT.search(value.__doc__.partition(">>>")[2])
}


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


def run_page(page, request):
    """Returns the names that its code defines."""
    if jax.default_backend() != "cpu":
        pytest.skip("the manual's meshes are written for eight CPU devices")
    namespace = {"__name__": "__main__"}
    for block in blocks(page):
        if "ibm-granite/" in block:
            request.getfixturevalue("checkpoint")
        exec(compile(block, page, "exec"), namespace)
    return namespace


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)])
def test_code_runs(page, request, capsys):
    run_page(page, request)
    if page == TUTORIAL:
        assert capsys.readouterr().out == "".join(blocks(page, "text"))


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_docstrings_examples(name, request):
    module, docstring = WITH_EXAMPLES[name]
    names = vars(module) | run_page("docs/reference/api/index.md", request)
    example = doctest.DocTestParser().get_doctest(docstring, names, name, None, 0)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert runner.run(example).failed == 0


def test_every_public_name_is_on_an_api_page():
    """A module or a class brings its members along."""
    text = "".join(path.read_text() for path in ROOT.glob("docs/reference/api/*.md"))
    listed = tuple(f"{name}." for name in re.findall(r"^::: jax_megamoe\.(.+)", text, re.M))
    names = [name for _, name, _ in public_api.public_objects()]
    assert [name for name in names if not f"{name}.".startswith(listed)] == []


@pytest.mark.parametrize("page", OUTSIDE_THE_SITE)
def test_links_from_outside_the_site_lead_to_files(page):
    files = re.findall(r"\]\((?!https?:)([^)#]+)", (ROOT / page).read_text())
    assert [file for file in files if not (ROOT / file).exists()] == []


def test_the_quickstart(capsys):
    runpy.run_path(str(ROOT / "examples/quickstart.py"), run_name="__main__")
    assert 1 < float(re.search(r"is ([\d.]+)% from unquantised", capsys.readouterr().out)[1]) < 9


def test_the_expert_parallel_example():
    printed = subprocess.check_output(
        [sys.executable, ROOT / "examples/expert_parallel.py"], text=True
    )
    assert re.search(r"collectives: (the same bits|within 0\.\d+%)", printed)
    assert "Inside the kernel: the same bits as one device" in printed
