"""Takes each flag from the command line, else the environment, else `--config`.

Every source gives a list of `Setting`s, which are text, and `_Reader` reads them all by the same
rules. argparse only splits the command line and prints the help.
"""

import difflib
import os
import re
import sys
from argparse import SUPPRESS, Action, ArgumentParser
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from kvplane.app.cli import sources
from kvplane.app.cli.sources import Setting
from kvplane.app.settings import vllm
from kvplane.app.settings.flags import Flag, Group, group_of
from kvplane.app.settings.kinds import SWITCH, text
from kvplane.common.errors import UserError

# By name, so that a new flag is covered, and so is one given to the wrong command.
_SECRET = re.compile(r"--(db|bearer|.*-(key|token|password))")
_SECRET_FILE = re.compile(r"--(.*-(key|token)-file|.*-(certfile|ca-certs))")
_HELP = ("-h", "--help")
_CONFIG = Flag(
    text("FILE"), "more flags, in YAML; KVPLANE_NAME in the environment sets --name too", "--config"
)


@dataclass(frozen=True)
class Command:
    summary: str
    settings: type
    takes_vllm_flags: bool = False
    passes_over: tuple[Flag, ...] = ()  # those of another command, so that its line can be pasted

    def flags(self) -> Iterator[tuple[str, Flag]]:
        """Each flag, with the title of its section in --help."""
        own = [*group_of(self.settings).flags(), ("", _CONFIG)]
        own += (("", flag) for flag in self.passes_over)
        yield from own
        if self.takes_vllm_flags:
            names = {flag.name for _, flag in own}
            yield from ((vllm.TITLE, flag) for flag in vllm.FLAGS if flag.name not in names)

    def spellings(self) -> dict[str, Flag]:
        """Every switch has a `--no-` form, so that a command line can undo a file."""
        found: dict[str, Flag] = {}
        for _, flag in self.flags():
            found |= dict.fromkeys((flag.name, *flag.aliases), flag)
            if flag.kind is SWITCH:
                found[_negation(flag)] = flag
        return found


@dataclass(frozen=True)
class Menu:
    summary: str
    entries: Mapping[str, "Command | Menu"]

    def commands(self) -> Iterator[tuple[str, Command]]:
        """All that are beneath, with names such as `audit verify`."""
        for name, entry in self.entries.items():
            if isinstance(entry, Menu):
                yield from ((f"{name} {action}", each) for action, each in entry.commands())
            else:
                yield name, entry


class Invocation(NamedTuple):
    group: Group
    values: dict[str, Any]  # of the flags that were given, by name
    origins: dict[str, str]  # of those that came from a variable or a file

    def settings(self) -> Any:
        return self.group.build(self.values)


class UnsupportedError(UserError):
    """`values` has the flags that could be read, and MODEL if some word is clearly a model."""

    def __init__(self, message: str, values: dict[str, Any]) -> None:
        super().__init__(message)
        self.values = values


def read(root: Menu, argv: Sequence[str]) -> Invocation:
    entry: Command | Menu = root
    prog = "kvplane"
    while isinstance(entry, Menu):
        if not argv or argv[0] not in entry.entries:
            _answer_without_command(entry, prog, argv[:1], is_root=entry is root)
        entry = entry.entries[argv[0]]
        prog += f" {argv[0]}"
        argv = argv[1:]
    return _Reader(root, entry, prog, argv).read()


class _UsageError(Exception):
    pass


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise _UsageError(message)


def _answer_without_command(menu: Menu, prog: str, words: Sequence[str], is_root: bool) -> NoReturn:
    """Print the help or the version, or say what is wrong with the first word."""
    parser = _Parser(prog, description=menu.summary, allow_abbrev=False)
    name = "".join(words).partition("=")[0]
    if is_root and name == "--version":
        from importlib.metadata import version

        print(f"kvplane {version('kvplane')}")
        parser.exit()
    if is_root:
        parser.add_argument("--version", action="store_true", help="print the version and exit")
    choices = parser.add_subparsers(required=True, metavar="COMMAND" if is_root else "ACTION")
    for word, entry in menu.entries.items():
        choices.add_parser(word, help=entry.summary)
    try:
        parser.parse_args(words)
    except _UsageError as error:
        problem = f"{name} goes after the command's name" if re.match(r"--\w", name) else error
    raise UserError(f"{problem}. See `{prog} --help`.")


class _Reader:
    def __init__(self, root: Menu, command: Command, prog: str, argv: Sequence[str]) -> None:
        self._root = root
        self._command = command
        self._prog = prog
        self._argv = list(argv)
        self._flags = command.spellings()
        self._values: dict[str, Any] = {}
        self._origins: dict[str, str] = {}
        self._unsupported: list[str] = []
        self._problems: list[str] = []
        self._unreadable: set[str] = set()  # flags whose values were refused
        self._stray: list[str] = []  # words that belong to no flag

    def read(self) -> Invocation:
        typed, self._stray = self._split_command_line()
        self._take(typed)
        self._take(self._known_variables())
        self._take(each for each in sources.from_vllm(os.environ) if each.flag in self._flags)
        if path := self._values.get(_CONFIG.name):
            self._take(sources.from_file(Path(path)))
        if self._unsupported or self._problems:
            self._fail()
        vllm.settle(self._values, self._origins)
        flags = [flag for _, flag in self._command.flags()]
        missing = [f.name for f in flags if f.required and f.name not in self._values]
        if missing:
            self._fail(f"the following arguments are required: {', '.join(missing)}")
        if self._stray:
            self._fail(f"unrecognized arguments: {' '.join(self._stray)}")
        self._values |= {f.implies: True for f in flags if f.implies and f.name in self._values}
        return Invocation(
            group=group_of(self._command.settings), values=self._values, origins=self._origins
        )

    def _split_command_line(self) -> tuple[list[Setting], list[str]]:
        """The settings, and the words that belong to none."""
        end = self._argv.index("--") if "--" in self._argv else len(self._argv)
        words = []
        takes_json = {name for name, flag in self._flags.items() if flag.kind.metavar == "JSON"}
        for word in map(vllm.respell, vllm.join_dotted(self._argv[:end], takes_json)):
            name, equals, value = word.partition("=")
            spelling = sources.as_flag(name) if name.startswith("--") else name
            if name in _HELP or not re.fullmatch(r"--?[a-zA-Z][\w.-]*", name):
                words.append(word)
            elif spelling in self._flags:
                words.append(spelling + equals + value)
            else:  # argparse would stop at the first
                self._refuse_flag(name if name in _secrets(self._argv) else spelling)
        typed: list[Setting] = []
        parser = _argument_parser(self._command, self._prog, words, typed)
        try:
            return typed, parser.parse_known_args(words + self._argv[end:])[1]
        except _UsageError as error:
            self._fail(str(error))

    def _known_variables(self) -> Iterator[Setting]:
        for setting in sources.from_environment(os.environ):
            if setting.flag in self._flags:
                yield setting
            elif (near := self._nearest(setting.flag, 0.9)) and not self._any_has(setting.flag):
                warning = f"{setting.origin} sets no flag. The nearest is {near}."
                print(f"kvplane: {warning}", file=sys.stderr)

    def _take(self, settings: Iterable[Setting]) -> None:
        """Take from one source what no earlier source has set."""
        earlier = set(self._values)
        taken: dict[str, str] = {}
        for setting in settings:
            flag = self._flags.get(setting.flag)
            place = f"{setting.origin}: " if setting.origin else "argument "
            place += setting.flag
            if flag is None:
                self._refuse_flag(setting.flag, setting.origin)
            elif flag.name in earlier:
                pass
            elif setting.origin and not setting.value:
                # A secret or a path that went missing must not open the door.
                if _SECRET.fullmatch(flag.name) or _SECRET_FILE.fullmatch(flag.name):
                    self._problems.append(f"{place} is empty. Give it a value, or leave it out")
            elif setting.origin and flag.name in taken:
                self._problems.append(f"{place} sets the same as {taken[flag.name]}. Keep one")
            else:
                taken[flag.name] = setting.origin
                self._set(flag, setting, place)

    def _set(self, flag: Flag, setting: Setting, place: str) -> None:
        before = self._values.setdefault(flag.name, ())  # even a bad value hides later sources
        try:
            texts = setting.texts(flag.kind.several)
            values = tuple(self._convert(flag, text, setting.origin) for text in texts)
        except UserError as error:
            self._problems.append(f"{place}: {str(error).removesuffix('.')}")
            self._unreadable.add(flag.name)
            return
        if flag.kind.several:
            value = before + values if flag.kind.repeats else values
        elif flag.kind is SWITCH and setting.flag == _negation(flag):
            value = not values[0]
        else:
            value = values[0] if values else None
        self._values[flag.name] = value
        if setting.origin:
            self._origins[setting.flag] = setting.origin

    def _convert(self, flag: Flag, text: str, origin: str) -> Any:
        kind = flag.kind
        if origin and kind.nargs == "?" and text.lower() in ("true", "false"):  # `hf-token: true`
            return None
        with suppress(ValueError, OverflowError, RecursionError):
            value = kind.read(text)
            if kind.choices and value not in kind.choices:
                cure = f"choose from {', '.join(map(str, kind.choices))}"
                self._refuse(f"{flag.name} {value}", origin, cure)
                self._unreadable.add(flag.name)
            return value
        shown = "the value" if _SECRET.fullmatch(flag.name) else repr(text)
        raise UserError(f"{shown} is not {kind.expected}")

    def _refuse_flag(self, spelling: str, origin: str = "") -> None:
        if (base := spelling.partition(".")[0]) in self._flags:
            cure = f"give {base} its JSON"
        elif self._any_has(spelling):
            cure = "it is a flag of another command"
        else:
            near = self._nearest(spelling, 0.82)
            cure = near and f"the nearest is {near}"
        self._refuse(spelling, origin, cure)

    def _refuse(self, what: str, origin: str, cure: str) -> None:
        self._unsupported.append(what + (origin and f" in {origin}") + (cure and f" ({cure})"))

    def _any_has(self, spelling: str) -> bool:
        return any(spelling in command.spellings() for _, command in self._root.commands())

    def _nearest(self, spelling: str, cutoff: float) -> str:
        return "".join(difflib.get_close_matches(spelling, self._flags, n=1, cutoff=cutoff))

    def _fail(self, *problems: str) -> NoReturn:
        """Whatever else is wrong, the message lists all that is not supported."""
        listed = [f"not supported: {'; '.join(self._unsupported)}"] if self._unsupported else []
        message = ". Also, ".join([*listed, *self._problems, *problems])
        for secret in _secrets(self._argv):
            message = re.sub(rf"(?<![\w-]){re.escape(secret)}(?![\w-])", "***", message)
        message += f". See `{self._prog} --help`."
        if not self._unsupported:
            raise UserError(message) from None
        left_out = {*self._unreadable, "MODEL"}
        values = {name: value for name, value in self._values.items() if name not in left_out}
        vllm.move_rope_flags(values)
        if self._values.get("MODEL"):
            words = self._values["MODEL"], *self._stray
            if model := next(filter(self._is_a_model, words), None):
                values["MODEL"] = model
        raise UnsupportedError(message, values) from None

    def _is_a_model(self, word: str) -> bool:
        """What follows an unknown flag may be its value, and that must not be sent to the hub."""
        with suppress(OSError, RuntimeError):  # too long a name, or the home of no user
            if word and Path(word, "config.json").expanduser().is_file():
                return True
        before = [flag for flag, after in pairwise(self._argv) if after == word]
        unknown = (f.startswith("-") and sources.as_flag(f) not in self._flags for f in before)
        secret = word in _secrets(self._argv)
        return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", word)) and not secret and not any(unknown)


def _argument_parser(
    command: Command, prog: str, words: Sequence[str], typed: list[Setting]
) -> ArgumentParser:
    """A parser of `words` that converts nothing, and adds what it finds to `typed`."""

    class Note(Action):
        def __call__(self, _: object, __: object, given: Any, spelling: str | None = None) -> None:
            if self.nargs == 0:
                given = "true"
            if spelling or given is not None:
                typed.append(Setting(flag=spelling or self.dest, value=given, origin=""))

    parser = _Parser(prog, description=command.summary, allow_abbrev=False)
    names = {word.partition("=")[0] for word in words}
    sections = {"": parser.add_argument_group("this command")}
    needed = []
    for title, flag in command.flags():
        if title not in sections:
            sections[title] = parser.add_argument_group(title)
        kind = flag.kind
        shape: dict[str, Any] = {"action": Note, "nargs": kind.nargs, "metavar": kind.metavar}
        spellings = [flag.name, *flag.aliases]
        if flag.positional:
            needed.append(flag.name + " ..." * kind.several)
            # With --model, a stray word must not pass for MODEL.
            if names.isdisjoint(flag.aliases):
                nargs = "?" if flag.aliases else kind.nargs
                parser.add_argument(flag.name, action=Note, nargs=nargs, help=flag.help)
            spellings.remove(flag.name)
        elif flag.required:
            needed.append(f"{flag.name} {kind.metavar}")
        if kind is SWITCH and flag.default is False:
            parser.add_argument(_negation(flag), help=SUPPRESS, **shape)
        elif kind is SWITCH:
            spellings.append(_negation(flag))
        if spellings:
            sections[title].add_argument(*spellings, help=_help(flag), **shape)
    parser.usage = " ".join([prog, *needed, "[FLAG ...]"])
    return parser


def _help(flag: Flag) -> str:
    if flag.positional:
        return f"another way to give {flag.name}"
    shown = flag.help
    if "(default" not in shown and type(flag.default) in (int, float, str):
        shown += f" (default: {flag.default})"
    elif flag.default is True:
        shown += " (default: on)"
    return shown.replace("%", "%%") or SUPPRESS


def _negation(switch: Flag) -> str:
    return f"--no-{switch.name[2:]}"


def _secrets(argv: Iterable[str]) -> Iterator[str]:
    """The values of a command line's secret flags, however misplaced those are."""
    flag = ""
    for word in argv:
        if word.startswith("--"):
            name, _, word = word.partition("=")
            flag = sources.as_flag(name)
        if word and _SECRET.fullmatch(flag):
            yield word
            flag = flag if flag == "--api-key" else ""  # the only one that takes several
