"""What the property tests share. Each run draws the same examples."""

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

schedules = st.fixed_dictionaries(
    {
        "seed": st.integers(0, 2**32 - 1),
        "num_sms": st.integers(1, 5),
        "slow_rank": st.integers(0, 8),
    }
)


def examples(quick, long):
    return pytest.mark.parametrize("count", [quick, pytest.param(long, marks=pytest.mark.long)])


def drawing(count):
    return settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
