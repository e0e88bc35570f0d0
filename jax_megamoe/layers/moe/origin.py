"""Where a pretrained block came from."""

from dataclasses import dataclass, field


@dataclass(frozen=True, repr=False)
class Origin:
    """The checkpoint that a block was read from, which saving it must know.

    Blocks of different models may be stacked or averaged, so only `revision` sets two apart. It
    must, or `jit` would hand one revision's block back with another's origin.

    Attributes:
        location: a Hub name, or a folder's absolute path.
        revision: the one that was asked for.
        commit: the one that it stood for.
        modified: when the folder's newest file had been written, in nanoseconds.
    """

    location: str | None = field(default=None, compare=False)
    revision: str | None = None
    commit: str | None = field(default=None, compare=False)
    modified: int = field(default=0, compare=False)

    def __repr__(self) -> str:
        return f"Origin({self.location!r})"
