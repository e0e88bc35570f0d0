"""How an option of the layer follows from config.json: a constant, a `Key`, or `Derived`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

_UNSET: Any = object()
_TEXT_MODEL = ("thinker_config", "text_config", "language_config", "llm_config")


class Key:
    """An entry of config.json. A list there has a value for each layer.

    Args:
        *spellings: its names; the first that is present counts. A dot leads into a section.
        default: its value where it is absent. Without one it is required.
        null: its value where it is null. By default that is as if it were absent.
        values: what each value means. Any other is refused.
    """

    def __init__(
        self,
        *spellings: str,
        default: Any = _UNSET,
        null: Any = _UNSET,
        values: Mapping[Any, Any] | None = None,
    ) -> None:
        self.spellings, self.default, self.null, self.values = spellings, default, null, values


class Derived:
    """`function` of the values of other settings."""

    def __init__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs


def sections(config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """A config.json, and the sections that lead to its text model, outermost first."""
    inner = (config[name] for name in _TEXT_MODEL if isinstance(config.get(name), Mapping))
    return [config, *sections(section)] if (section := next(inner, None)) else [config]


@dataclass
class ModelConfig:
    """What a config.json says of one layer of its text model.

    Attributes:
        defaults: the family's own, by a key's first spelling.
        used: the entries that have been read so far.
    """

    json: Mapping[str, Any]
    source: str
    layer: int
    defaults: Mapping[str, Any] = field(default_factory=dict)
    used: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.entries: dict[str, Any] = {}
        for section in sections(self.json):
            self.entries |= _flattened(section)
        for number, section in (self.entries.get("per_layer_config") or {}).items():
            if int(number) == self.layer:
                self.entries |= _flattened(section)

    def read(self, setting: Any) -> Any:
        """The value of a `Key`, of a `Derived`, or of a constant."""
        if isinstance(setting, Key):
            return self._read_key(setting)
        if not isinstance(setting, Derived):
            return setting
        inputs = ModelConfig(self.json, self.source, self.layer, self.defaults)
        args = [inputs.read(arg) for arg in setting.args]
        kwargs = {name: inputs.read(arg) for name, arg in setting.kwargs.items()}
        self.used |= inputs.used
        try:
            return setting.function(*args, **kwargs)
        except (TypeError, ValueError) as error:
            entries = ", ".join(f"{name} {value!r}" for name, value in inputs.used.items())
            raise self.error(f"has {entries}: {error}") from error

    def error(self, what: str) -> ValueError:
        return ValueError(f"config.json of {self.source} {what}")

    def _read_key(self, key: Key) -> Any:
        for name in key.spellings:
            if self.entries.get(name) is not None:
                value = self.used[name] = self._of_layer(name)
                if value is not None:
                    return self._meaning(key, name, value)
        if key.null is not _UNSET and any(name in self.entries for name in key.spellings):
            return key.null
        default = self.defaults.get(key.spellings[0], key.default)
        if default is _UNSET:
            raise self.error(f"lacks {' or '.join(key.spellings)}")
        return key.values.get(default, default) if key.values else default

    def _of_layer(self, name: str) -> Any:
        if not isinstance(value := self.entries[name], list):
            return value
        if self.layer >= len(value):
            raise self.error(f"has {name} for {len(value)} layers, so none for layer {self.layer}")
        return value[self.layer]

    def _meaning(self, key: Key, name: str, value: Any) -> Any:
        if key.values is None:
            if isinstance(key.default, int | float) and not isinstance(value, int | float):
                raise self.error(f"has {name} {value!r}; it should be like {key.default!r}")
            return value
        if value not in list(key.values):
            supported = ", ".join(map(repr, key.values))
            raise self.error(f"has {name} {value!r}; the supported values are {supported}")
        return key.values[value]


def _flattened(section: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    entries = {}
    for name, value in section.items():
        entries[prefix + name] = value
        if isinstance(value, Mapping):
            entries |= _flattened(value, f"{prefix}{name}.")
    return entries
