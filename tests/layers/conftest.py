import pytest


@pytest.fixture(autouse=True)
def compile_quickly(quick_compilation):
    """These tests compile many small programs and run each once."""
