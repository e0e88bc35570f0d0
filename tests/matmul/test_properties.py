"""Whatever validation accepts is right, for random shapes, formats, ranks and schedules."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from support import number_formats as nf
from support.matmul_cases import BF16, F16, F32, FORMATS, HIF8, INT8, Case, Quantized
from support.properties import drawing, examples

from jax_megamoe.runtime import interpreter
from jax_megamoe.runtime.tuning import tuned

quantized = st.builds(
    Quantized,
    st.sampled_from([nf.E4M3, nf.E5M2, nf.E2M1, INT8, nf.INT4, HIF8]),
    st.tuples(st.sampled_from([1, None, 24, 128]), st.sampled_from([None, 32, 64, 96, 128, 256])),
    st.sampled_from([F32, BF16, nf.E8M0]),
    st.sampled_from([None, None, None, INT8, F16]),
)
halves = st.sampled_from([F16, BF16])
pairs = (
    st.sampled_from(list(FORMATS.values()))
    | st.tuples(quantized | halves, quantized)
    | st.tuples(quantized, halves)
)


@st.composite
def cases(draw, ranks, scatters):
    forms = draw(pairs)
    extents = [form.block[1] or 16 for form in forms if isinstance(form, Quantized)]
    unit = int(np.lcm.reduce([16, *extents])) if ranks > 1 else 16
    rows = [*draw(st.lists(st.integers(1, 3), max_size=1)), draw(st.integers(1, 150))]
    scatter_axis = draw(st.integers(0, len(rows) - 1)) if scatters else None
    if scatters:
        rows[scatter_axis] += -rows[scatter_axis] % ranks
    case = Case.random(
        forms,
        tuple(rows),
        k=unit * draw(st.integers(1, max(1, 400 // ranks // unit))),
        n=16 * draw(st.integers(1, 20)),
        transpose_w=draw(st.booleans()),
        ranks=ranks,
        terms=draw(st.sampled_from(["", "bias", "residual", "bias residual"])),
        seed=draw(st.integers(0, 99)),
    )
    return case, scatter_axis


@examples(25, 1000)
def test_any_call_matches_float64(count):
    @drawing(count)
    @given(st.data(), st.sampled_from([1, 2, 3, 4, 8]), st.booleans(), st.booleans())
    def check(data, ranks, scatters, fused):
        case, scatter_axis = data.draw(cases(ranks, scatters))
        # float16 would overflow with the larger scales.
        wire, out = data.draw(st.tuples(*[st.sampled_from([BF16, F32])] * 2))
        implementation = data.draw(st.sampled_from(["interpret"] * 3 + ["reference"]))
        schedule = data.draw(st.tuples(st.integers(0, 99), st.integers(1, 4), st.integers(0, 8)))
        with (
            tuned(
                variant=data.draw(st.sampled_from(["auto", *case.variants()])),
                band=data.draw(st.integers(0, 3)),
            ),
            interpreter.schedule(*schedule),
        ):
            got = case.reduce(implementation, fused, scatter_axis, wire_dtype=wire, out_dtype=out)
        case.assert_matches(got, implementation, wire)

    check()
