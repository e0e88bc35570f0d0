"""All that is public. As a script, it prints the signatures that public_api.txt pins."""

import collections
import importlib
import inspect
import re

MODULES = ("", "nnx", "linen", "checkpoints", "checkpoints.layouts", "compat", "serving")
MODULES += ("runtime.tuning",)
NOT_PINNED = {
    "PeerWorkspace",  # Made only by its two class methods.
    "nnx.Constant",  # Its arguments are flax's.
}


def public_objects():
    """(module, name within the package, value) of each export, and of its documented methods."""
    for prefix in MODULES:
        module = importlib.import_module(f"jax_megamoe.{prefix}".rstrip("."))
        for export in module.__all__:
            name, value = f"{prefix}.{export}".lstrip("."), getattr(module, export)
            yield module, name, value
            for member, field in _members(value).items() if inspect.isclass(value) else ():
                is_method = inspect.isfunction(field) or isinstance(field, classmethod)
                if is_method and (member == "__call__" or member[0] != "_") and field.__doc__:
                    yield module, f"{name}.{member}", getattr(value, member)


def _members(cls):
    """With those that the flax layers share in a private base."""
    shared = [vars(base) for base in cls.__bases__ if base.__name__ == "_Layer"]
    return collections.ChainMap(vars(cls), *shared)


def signatures():
    """Without annotations, and without what flax and Python add."""
    found = {}
    for _, name, value in public_objects():
        if callable(value) and name not in NOT_PINNED:
            # nnx's metaclass hides a layer's arguments.
            function = value.__init__ if type(value).__module__.startswith("flax") else value
            found[name] = inspect.Signature(
                parameter.replace(annotation=parameter.empty)
                for parameter in inspect.signature(function).parameters.values()
                if parameter.name not in ("self", "parent")
            )
    return found


def pins():
    return sorted(_pin(name, signature) for name, signature in signatures().items())


def _pin(name, signature):
    """Tables are data, which may grow, and an address differs from run to run."""
    text = str(signature)
    for parameter in signature.parameters.values():
        if isinstance(parameter.default, tuple) and len(table := repr(parameter.default)) > 60:
            text = text.replace(f"{parameter.name}={table}", f"{parameter.name}=<table>")
    text = re.sub(r"<class '[\w.]*\.(\w+)'>", r"\1", text)
    return name + re.sub(r"<(function|object) .*? at 0x\w+>", r"<\1>", text)


if __name__ == "__main__":
    print(*pins(), sep="\n")
