import pytest

from jax_megamoe.runtime import native

KERNEL = native.load("cpu")


@pytest.fixture(params=["avx512_bf16", "avx512_vnni", "avx512", "avx2", "neon_dot", "portable"])
def instruction_set(request):
    """Runs the test once on each instruction set."""
    if request.param not in KERNEL.instruction_sets():
        pytest.skip(f"this processor lacks {request.param}")
    KERNEL.use_instruction_set(request.param)
    yield request.param
    KERNEL.use_instruction_set(KERNEL.instruction_sets()[0])
