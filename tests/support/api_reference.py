"""Makes docs/api.md from the docstrings of all that is public. `make api` writes it."""

import importlib
import inspect
import re

MODULES = ("", ".nnx", ".linen", ".checkpoints", ".compat", ".serving", ".runtime.tuning")

_HEAD = """# API reference

This is all that is public, and so keeps working in later releases. `make api` writes it from the
docstrings. Examples take `mm`, `jax`, `jnp`, `P` and `nnx` as imported, a `mesh` with the axes
`"ep"` and `"tp"`, 8 tokens `x` of width 64 with their `ids` and `weights`, 4 `experts`, and a
matrix `w`.
"""


def public_objects():
    """By module and name: functions, classes, and the classes' documented methods."""
    for suffix in MODULES:
        module = importlib.import_module(f"jax_megamoe{suffix}")
        for name in module.__all__:
            if not callable(value := getattr(module, name)):
                continue
            yield module, name, value
            for member, field in vars(value).items() if inspect.isclass(value) else ():
                is_method = inspect.isfunction(field) or isinstance(field, classmethod)
                if is_method and (member == "__call__" or member[0] != "_") and field.__doc__:
                    yield module, f"{name}.{member}", getattr(value, member)


def describe(name, function):
    """Without annotations, and without what flax and Python add or print differently."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "parent")
    ]
    text = str(inspect.Signature(parameters))
    text = re.sub(r"<class '[\w.]*\.(\w+)'>", r"\1", text)
    return name + re.sub(r"<(function|object) .*? at 0x\w+>", r"<\1>", text)


def page():
    parts, current = [_HEAD], None
    for module, name, value in public_objects():
        if module is not current:
            parts.append(f"## `{module.__name__}`\n\n{inspect.getdoc(module)}\n")
            current = module
        # nnx's metaclass hides a layer's arguments.
        call = describe(
            name, value.__init__ if type(value).__module__.startswith("flax") else value
        )
        parts.append(
            f"### `{name}`\n\n`{call}`\n\n{_as_markdown(inspect.cleandoc(value.__doc__ or ''))}\n"
        )
    return "\n".join(parts)


def _as_markdown(docstring):
    def section(match):
        title, body = match[1], inspect.cleandoc("\n" + match[2])
        if title == "Example":
            return f"```pycon\n{body}\n```\n"
        if title == "Returns":
            return f"Returns: {body}\n"
        return re.sub(r"^(\S[^:\n]*):", r"- `\1`:", body, flags=re.M) + "\n"

    return re.sub(r"^(\w+):\n((?:    .*\n?)+)", section, docstring, flags=re.M).rstrip()


if __name__ == "__main__":
    print(page(), end="")
