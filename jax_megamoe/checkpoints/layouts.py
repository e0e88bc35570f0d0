"""The ways in which checkpoints arrange experts' matrices in tensors, as data."""

from dataclasses import KW_ONLY, dataclass, replace

__all__ = ["fused", "separate"]


@dataclass(frozen=True)
class Stored:
    """A tensor of one matrix, or of gate and up together: of one expert, or of all.

    Attributes:
        stem: its name without the suffix that the scheme adds, such as ".weight". `{expert}` stands
            for an expert's number.
        holds: "gate", "up" or "down", in the order of its outputs.
        stacked: it has a leading axis of experts.
        joined: in a stack, that axis is merged with the next.
        transposed: a float matrix is `[in, out]`, not `[out, in]`.
        interleaved: the outputs of gate and up alternate.
        restacked: a stack of linear layers, each with the scales that it had alone.
    """

    stem: str
    holds: tuple[str, ...]
    _: KW_ONLY
    stacked: bool = False
    joined: bool = False
    transposed: bool = False
    interleaved: bool = False
    restacked: bool = False

    def outputs(self, count: int) -> dict[str, slice]:
        """Which of its `count` outputs belong to each matrix."""
        parts = len(self.holds)
        if self.interleaved:
            return {name: slice(i, None, parts) for i, name in enumerate(self.holds)}
        size = count // parts
        return {name: slice(i * size, (i + 1) * size) for i, name in enumerate(self.holds)}


Layout = tuple[Stored, ...]
"""The tensors that together hold all the matrices of a set of experts."""


def separate(module: str, gate: str | None, up: str, down: str, **form: bool) -> Layout:
    """A tensor for each matrix. `gate` is None for experts without one."""
    stems = {"gate": gate, "up": up, "down": down}
    return tuple(Stored(module + stem, (name,), **form) for name, stem in stems.items() if stem)


def fused(module: str, gate_up: str, down: str, **form: bool) -> Layout:
    """One tensor for gate and up, and one for down."""
    first = Stored(module + gate_up, ("gate", "up"), **form)
    return first, replace(first, stem=module + down, holds=("down",), interleaved=False)


def linears(module: str) -> tuple[Layout, ...]:
    """Three linear layers, under either of their usual sets of names."""
    return separate(module, "gate_proj", "up_proj", "down_proj"), separate(module, "w1", "w3", "w2")


def stacks(**form: bool) -> Layout:
    """The two stacks in which transformers keeps routed experts."""
    return fused("experts.", "gate_up_proj", "down_proj", stacked=True, **form)


def as_quantizers_write(layout: Layout) -> list[Layout]:
    """What quantisers make of routed experts: linear layers, which they may stack again."""
    first = layout[0]
    if first.stacked and first.stem.endswith(".experts.gate_up_proj"):
        module = first.stem.removesuffix("gate_up_proj")
        linear = linears(module + "{expert}.")[0]
        return [*as_quantizers_write(linear), linear]
    if ".{expert}." not in first.stem or len(first.holds) > 1:
        return []
    apart = tuple(
        replace(s, stem=s.stem.replace(".{expert}.", "."), stacked=True, restacked=True)
        for s in layout
    )
    if not first.stem.endswith(".gate_proj"):
        return [apart]
    module = apart[0].stem.removesuffix("gate_proj")
    return [apart, fused(module, "gate_up_proj", "down_proj", stacked=True, restacked=True)]


PER_EXPERT = linears("experts.{expert}.")
