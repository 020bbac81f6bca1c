"""Declares a flag once, as a field of the dataclass that will hold its value.

    @settings
    class EngineSettings:
        block_size: int = flag(COUNT, "tokens in a KV block", default=16)

That is `--block-size`, `KVPLANE_BLOCK_SIZE` and `block-size:` in a config file. A field made with
`group` holds another dataclass, and brings its flags along.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Any, Generic, TypeVar, cast, dataclass_transform, overload

from kvplane.app.settings.kinds import SWITCH, Kind

T = TypeVar("T")

_UNSET = object()


@dataclass(frozen=True)
class Flag:
    kind: Kind[Any]
    help: str  # empty for a flag that --help hides
    name: str = ""  # by default the field's. A name such as MODEL is a positional argument
    aliases: tuple[str, ...] = ()
    default: Any = _UNSET  # text is read as if it were given, so that --help can show `1GiB`
    required: bool = False
    implies: str = ""  # a switch that this flag turns on

    @property
    def positional(self) -> bool:
        return not self.name.startswith("-")

    @property
    def default_value(self) -> Any:
        return self.kind.parse(self.default) if isinstance(self.default, str) else self.default


@dataclass(frozen=True)
class Group:
    make: Callable[..., Any]
    members: Mapping[str, "Flag | Group"]  # by the keyword that `make` takes
    title: str = ""  # of a section in --help

    def flags(self, outer_title: str = "") -> Iterator[tuple[str, Flag]]:
        """Each flag, with the title of its section."""
        title = self.title or outer_title
        for member in self.members.values():
            yield from member.flags(title) if isinstance(member, Group) else [(title, member)]

    def build(self, values: Mapping[str, Any]) -> Any:
        """`values` has the flags that were given, by name."""
        keywords = {}
        for keyword, member in self.members.items():
            if isinstance(member, Group):
                keywords[keyword] = member.build(values)
            elif member.name in values:
                keywords[keyword] = values[member.name]
            elif member.default is not _UNSET:
                keywords[keyword] = member.default_value
        return self.make(**keywords)

    def spell(self, built: object) -> Iterator[str]:
        """As words of a command line, the flags that differ from their defaults."""
        for keyword, member in self.members.items():
            value = getattr(built, keyword)
            if isinstance(member, Group):
                yield from member.spell(value)
            elif not member.positional and value != member.default_value:
                text = json.dumps(value) if isinstance(value, dict) else value
                yield member.name if value is True else f"{member.name}={text}"


@dataclass_transform(frozen_default=True, kw_only_default=True)
def settings(cls: type[T]) -> type[T]:
    return dataclass(frozen=True, kw_only=True)(cls)


@overload
def flag(kind: Kind[T], help: str, *, default: T | str, **more: Any) -> T: ...
@overload
def flag(kind: Kind[T], help: str, *, required: bool, **more: Any) -> T: ...
@overload
def flag(kind: Kind[T], help: str, **more: Any) -> T | None: ...
def flag(kind: Kind[Any], help: str, **more: Any) -> Any:
    """A field. The keywords are those of `Flag`."""
    declared = Flag(kind, help, **more)
    default = None if declared.default is _UNSET else declared.default_value
    return field(default=MISSING if declared.required else default, metadata={Flag: declared})


def switch(help: str, default: bool = False) -> bool:
    return flag(SWITCH, help, default=default)


def argument(kind: Kind[T], help: str, *aliases: str) -> T:
    """A positional argument, named by its kind's metavar."""
    return flag(kind, help, required=True, name=kind.metavar, aliases=aliases)


def group(cls: type[T], title: str = "", /, **flags: Any) -> T:
    """A field that holds a `cls`.

    A dataclass of the planes knows nothing of flags, so `flags` has a `flag` for each field that
    can be set. The dataclass supplies the default.
    """
    declared = group_of(cls, title, **flags)
    return cast(T, field(default_factory=lambda: declared.build({}), metadata={Flag: declared}))


def group_of(cls: Any, title: str = "", /, **flags: Any) -> Group:
    defaults = {each.name: each.default for each in fields(cls) if each.default is not MISSING}
    members = {}
    for keyword, declared in ({each.name: each for each in fields(cls)} | flags).items():
        member = declared.metadata.get(Flag)
        if isinstance(member, Flag):
            name = member.name or "--" + keyword.replace("_", "-")
            default = defaults.get(keyword, _UNSET) if member.default is _UNSET else member.default
            members[keyword] = replace(member, name=name, default=default)
        elif member:
            members[keyword] = member
    return Group(cls, members, title)


@dataclass(frozen=True)
class Changes(Generic[T]):
    """The fields of a `T` whose flags were given."""

    given: Mapping[str, Any]

    def apply(self, original: T) -> T:
        return replace(original, **self.given)  # type: ignore[type-var]


def changes(group_field: T) -> Changes[T]:
    """A field with the flags of a `group`, but with no defaults."""
    original: Group = group_field.metadata[Flag]  # type: ignore[attr-defined]
    members = {
        keyword: replace(member, default=_UNSET, help=member.help.partition(" (default")[0])
        for keyword, member in original.members.items()
        if isinstance(member, Flag)
    }
    title = f"{original.title} (default: as recorded)"
    declared = Group(lambda **given: Changes(given), members, title)
    return cast(Changes[T], field(metadata={Flag: declared}))
