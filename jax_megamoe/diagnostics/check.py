"""Compares this machine's kernels with the reference."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import jax
import numpy as np

from jax_megamoe.diagnostics.compare import distance
from jax_megamoe.diagnostics.samples import SAMPLES, Sample
from jax_megamoe.runtime.backends import BACKENDS, NATIVE


class Outcome(NamedTuple):
    verdict: Literal["ok", "FAILED", "skipped"]
    implementation: str
    sample: str
    detail: str

    def __str__(self) -> str:
        return f"{self.verdict:8} {self.implementation:10} {self.sample}: {self.detail}"


def own_kernels() -> list[str]:
    """The tuned implementations for which JAX has a device."""
    return [name for name, on in NATIVE.items() if BACKENDS[name].by_default and _device(on)]


def check(implementations: Sequence[str]) -> Iterator[Outcome]:
    """An implementation fails if it is wrong on any sample, or can run none of them."""
    for implementation in implementations:
        platform = NATIVE[implementation]
        if _device(platform) is None:
            yield Outcome("FAILED", implementation, "all", f"JAX has no {platform} device")
            continue
        verdicts = set()
        for sample in SAMPLES:
            outcome = _check_sample(implementation, sample)
            verdicts.add(outcome.verdict)
            yield outcome
        if verdicts == {"skipped"}:
            yield Outcome("FAILED", implementation, "all", "it cannot run here")


def _check_sample(implementation: str, sample: Sample) -> Outcome:
    device = _device(NATIVE[implementation])
    # The reference stays on the host, where a fault of the GPU or its compiler cannot reach it.
    with jax.default_device(_device("cpu") or device):
        arguments = sample.arguments()
        try:
            actual = np.asarray(
                sample.function(implementation)(**jax.device_put(arguments, device))
            )
        except NotImplementedError as error:
            return Outcome("skipped", implementation, sample.name, str(error))
        except jax.errors.JaxRuntimeError as error:
            return Outcome("FAILED", implementation, sample.name, str(error))
        found = distance(actual, np.asarray(sample.function("reference")(**arguments)))
    close = found.is_within(sample.tolerance)
    return Outcome("ok" if close else "FAILED", implementation, sample.name, str(found))


def _device(platform: str) -> jax.Device | None:
    try:
        return jax.local_devices(backend=platform)[0]
    except RuntimeError:
        return None
