"""What `jax.export` needs to take our ops to another process. Import it on both sides."""

import dataclasses
import json
from typing import Any

import jax

from jax_megamoe.moe.experts import Experts
from jax_megamoe.moe.lora import LoRA
from jax_megamoe.quant import QArray, qtypes
from jax_megamoe.runtime import native
from jax_megamoe.runtime.backends import NATIVE

__all__ = ["disabled_checks", "load_kernels"]


def disabled_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` for `jax.export.export`, which otherwise refuses our kernels."""
    return [
        jax.export.DisabledSafetyCheck.custom_call(native.target(name, op))
        for name in load_kernels()
        for op in native.load(name).handlers
    ]


def load_kernels() -> list[str]:
    """Registers our kernels with XLA, for an exported program. Returns their implementations."""
    return [name for name in NATIVE if native.why_unavailable(name) is None]


def _read_qarray(text: bytes) -> tuple[Any, ...]:
    block, qtype, remainders, names = json.loads(text)
    return tuple(block), qtypes.canonical_qtype(qtype), tuple(remainders), tuple(names)


def _register(kind: Any, read: Any, build: Any) -> None:
    jax.export.register_pytree_node_serialization(
        kind,
        serialized_name=f"jax_megamoe.{kind.__name__}",
        serialize_auxdata=lambda static: json.dumps(static, default=str).encode(),
        deserialize_auxdata=read,
        from_children=build,
    )


def _register_dataclass(kind: Any) -> None:
    """Its one static field comes last."""
    name = dataclasses.fields(kind)[-1].name

    def build(static: tuple[Any], children: Any) -> Any:
        return kind(*children, **{name: static[0]})

    _register(kind, lambda text: tuple(json.loads(text)), build)


_register(QArray, _read_qarray, QArray.tree_unflatten)
_register_dataclass(Experts)
_register_dataclass(LoRA)
