import pytest

from jax_megamoe.runtime import native

KERNEL = native.load("cpu")


@pytest.fixture(params=KERNEL.instruction_sets())
def instruction_set(request):
    """Runs the test once on each instruction set that this processor has."""
    KERNEL.use_instruction_set(request.param)
    yield request.param
    KERNEL.use_instruction_set(KERNEL.instruction_sets()[0])
