"""docs/api.md is what the docstrings say, and their examples run."""

import doctest
import pathlib
import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.sharding import AxisType
from support import api_reference
from support.implementations import make_mesh

import jax_megamoe as mm

# These read or write a checkpoint, or change the table of families. tests/checkpoints covers them.
LEFT_OUT = re.compile(r"Qwen/|ibm-granite/|save_moe|register_family")
WITH_EXAMPLES = {
    f"{module.__name__}.{name}": (module, value.__doc__)
    for module, name, value in api_reference.public_objects()
    if ">>>" in (value.__doc__ or "") and not LEFT_OUT.search(value.__doc__.partition(">>>")[2])
}


def test_the_page_is_current():
    page = pathlib.Path(__file__).parents[1] / "docs/api.md"
    assert page.read_text() == api_reference.page(), "run `make api`"


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_examples(name):
    module, docstring = WITH_EXAMPLES[name]
    x, matrices = jnp.ones((8, 64), jnp.bfloat16), jnp.ones((4, 64, 64), jnp.bfloat16)
    ids, weights = mm.route(jnp.eye(8, 4), 2)
    names = {"mm": mm, "jax": jax, "jnp": jnp, "nnx": nnx, "P": jax.P, "PartitionSpec": jax.P}
    names |= {"x": x, "ids": ids, "weights": weights, "w": matrices[0]}
    names["experts"] = mm.Experts(matrices, matrices, matrices)
    names["mesh"] = make_mesh("cpu", (2, 2), ("ep", "tp"), AxisType.Auto)
    example = doctest.DocTestParser().get_doctest(docstring, vars(module) | names, name, None, 0)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    assert runner.run(example).failed == 0
