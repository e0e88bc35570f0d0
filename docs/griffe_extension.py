"""Tells griffe, from which mkdocstrings builds the API pages, what the source does not show."""

import inspect
import pkgutil
import re
from typing import Any

import griffe

# These classes get their arguments only when they are imported.
GENERATED = ("linen.MoE", "linen.RowParallelLinear", "nnx.Routing")
NOT_FOR_USERS = ("parent", "origin")


class ApiPages(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        """griffe shows only a section named "Examples" as code."""
        if obj.docstring:
            obj.docstring.value = re.sub("(?m)^Example:$", "Examples:", obj.docstring.value)

    def on_function_instance(self, *, func: griffe.Function, **_: Any) -> None:
        """A default that names a constant of the module is shown as that constant's value."""
        for parameter in func.parameters:
            constant = func.module.members.get(str(parameter.default))
            if isinstance(constant, griffe.Attribute):
                parameter.default = constant.value

    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        for name in GENERATED:
            live = inspect.signature(pkgutil.resolve_name(pkg[name].path)).parameters.values()
            parameters = (_parameter(each) for each in live if each.name not in NOT_FOR_USERS)
            constructor = griffe.Function("__init__", parameters=griffe.Parameters(*parameters))
            pkg[name].set_member("__init__", constructor)
        # The assignment would hide the inherited method, which has the docstring.
        del pkg["checkpoints.checkpoint.Checkpoint"].members["path"]


def _parameter(live: inspect.Parameter) -> griffe.Parameter:
    default = getattr(live.default, "__name__", repr(live.default))
    return griffe.Parameter(
        live.name,
        kind=griffe.ParameterKind(live.kind.description),
        default=None if live.default is live.empty else default,
    )
