"""Tells griffe, from which `make api` writes api.md, what it cannot read in the source."""

import inspect
import pkgutil
import re
from collections.abc import Callable
from typing import Any

import griffe

# No `__all__` lists these, since importing the package does not import them.
OTHER_PUBLIC_MODULES = ("nnx", "linen", "checkpoints", "serving", "runtime.tuning")

PREFACE = """
This is all that is public, and so keeps working in later releases. `make api` writes it from the
docstrings. Examples take `mm`, `jax`, `jnp`, `P` and `nnx` as imported, a `mesh` with the axes
`"ep"` and `"tp"`, 8 tokens `x` of width 64 with their `ids` and `weights`, 4 `experts`, and a
matrix `w`.
"""

HEADINGS = {"Example:$": "Examples:", "Attributes:$": "Args:", r"Returns:\s+": "**Returns:** "}


class PublicApi(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        pkg.docstring.value += f"\n{PREFACE}"
        pkg.members |= {name: pkg[name] for name in OTHER_PUBLIC_MODULES}
        pkg.exports += OTHER_PUBLIC_MODULES
        _publish(pkg)


def _publish(module: griffe.Module) -> None:
    """Only what `__all__` lists is public. griffe would take every submodule to be."""
    for name, member in module.members.items():
        member.public = name in (module.exports or ())
        if not member.public:
            continue
        if member.is_module:
            _publish(member)
            continue
        if member.is_class:
            _complete(member)
        for part in (member, *member.members.values()):
            if part.docstring:
                _tidy(part.docstring)


def _complete(cls: griffe.Class) -> None:
    """Adds methods that are assigned or lie in a private base, and an inherited constructor."""
    live = pkgutil.resolve_name(cls.path)
    for name, value in vars(live).items():
        if inspect.isfunction(value) and name in cls.members and cls.members[name].is_attribute:
            cls.set_member(name, _function(name, value))
    for base in (base for base in live.__bases__ if base.__name__ == "_Layer"):
        for name, value in vars(base).items():
            if inspect.isfunction(value) and name[0] != "_" and name not in cls.members:
                cls.set_member(name, _function(name, value))
    if "__init__" not in cls.members:
        cls.set_member("__init__", _function("__init__", live))


def _function(name: str, live: Callable[..., Any]) -> griffe.Function:
    parameters = [
        griffe.Parameter(p.name, kind=griffe.ParameterKind(p.kind.description), default=_default(p))
        for p in inspect.signature(live).parameters.values()
        if p.name not in ("self", "parent")  # linen adds `parent`.
    ]
    function = griffe.Function(name, parameters=griffe.Parameters(*parameters))
    if inspect.isfunction(live) and live.__doc__:
        function.docstring = griffe.Docstring(live.__doc__, parent=function, parser="google")
    return function


def _default(parameter: inspect.Parameter) -> str | None:
    if parameter.default is parameter.empty:
        return None
    if inspect.isclass(parameter.default):
        return parameter.default.__name__
    text = repr(parameter.default)
    return "..." if "<" in text or len(text) > 60 else text


def _tidy(docstring: griffe.Docstring) -> None:
    """griffe2md would link types and attributes to anchors that the page does not have."""
    for heading, replacement in HEADINGS.items():
        docstring.value = re.sub(f"^{heading}", replacement, docstring.value, flags=re.M)
    for section in docstring.parsed:
        if isinstance(section, griffe.DocstringSectionParameters):
            for entry in section.value:
                entry.name, entry.annotation = f"`{entry.name}`", None
