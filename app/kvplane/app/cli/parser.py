"""A parser that takes each flag from the command line, else the environment, else `--config`."""

import difflib
import json
import os
import re
import sys
from argparse import (
    Action,
    ArgumentParser,
    ArgumentTypeError,
    Namespace,
    _AppendAction,
    _SubParsersAction,
)
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from kvplane.app.settings import vllm
from kvplane.app.settings.sources import Setting, as_flag, from_environment, from_file
from kvplane.common.errors import UserError

_SECRET = re.compile(r"--(db|bearer|.*-(key|token|password))")
_GUARD = re.compile(r"--(.*-(key|token)-file|.*-(certfile|ca-certs))")
_YES, _NO = ("true", "yes", "on", "1"), ("false", "no", "off", "0")
# Without this, a node that takes the place of vLLM would be open to all.
_VLLM_VARIABLES = {"VLLM_API_KEY": "--api-key"}


class Parser(ArgumentParser):
    """It parses once. The result's `origins` tells of each flag that came from elsewhere."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.allow_abbrev = False
        self._flags = self._option_string_actions
        self._all_flags: set[str] = set()
        self._settled: set[object] = set()
        self._unsupported: list[str] = []
        self._secrets: list[str] = []

    def commands(self) -> Iterator["Parser"]:
        """The parsers that have no commands beneath them."""
        below = (action for action in self._actions if isinstance(action, _SubParsersAction))
        children = [child for action in below for child in action.choices.values()]
        for child in dict.fromkeys(children):
            yield from child.commands()
        if not children:
            yield self

    def add_config(self) -> None:
        """Call this on the root, once every command has its flags."""
        all_flags = {flag for command in self.commands() for flag in command._flags}
        for command in self.commands():
            command._all_flags = all_flags
            meaning = "more flags, in YAML; KVPLANE_NAME in the environment sets --name too"
            command.add_argument("--config", metavar="FILE", help=meaning)

    def error(self, message: str) -> NoReturn:
        """Whatever else is wrong, the message lists all that is not supported."""
        listed = f"not supported: {'; '.join(self._unsupported)}" if self._unsupported else ""
        message = ". Also, ".join(filter(None, (listed, message)))
        for secret in self._secrets:
            message = re.sub(rf"(?<![\w-]){re.escape(secret)}(?![\w-])", "***", message)
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self._secrets = list(_secrets(args or ()))
        if (
            self._subparsers
            and args
            and re.fullmatch(r"--[\w-]+", flag := args[0].split("=")[0])
            and flag not in self._flags
        ):
            self.error(f"{flag} goes after the command's name")
        if "--config" not in self._flags or {"-h", "--help"} & set(args):
            return super().parse_known_args(args, namespace)
        words = self._read_command_line(args)
        parsed = Namespace(origins={})
        self._apply(self._environment(), parsed)
        self._apply(self._vllm_environment(), parsed)
        if path := _config_path(words, parsed):
            self._apply(from_file(Path(path)), parsed)
        if "--served-model-name" in words:
            self._settled.add("model")  # it may have taken MODEL for a name
        for action in self._actions:
            action.required &= self._choice(action) not in self._settled
        for group in self._mutually_exclusive_groups:
            group.required &= group not in self._settled
        parsed, rest = super().parse_known_args(words, parsed)
        if self._unsupported:
            self.error("")
        vllm.settle(parsed, grpc_port_given="grpc_port" in self._settled)
        return parsed, rest

    def _check_value(self, action: Action, value: Any, origin: str = "") -> None:
        """argparse would stop at the first value that is not among its flag's choices."""
        if not action.option_strings:
            super()._check_value(action, value)
        elif action.choices is not None and value not in action.choices:
            cure = f"choose from {', '.join(map(str, action.choices))}"
            self._refuse(f"{action.option_strings[0]} {value}", origin, cure)

    def _refuse(self, what: str, origin: str, cure: str) -> None:
        self._unsupported.append(what + (origin and f" in {origin}") + (cure and f" ({cure})"))

    def _refuse_flag(self, flag: str, origin: str = "") -> None:
        if (base := flag.partition(".")[0]) in self._flags.keys() - {"--help"}:
            cure = f"give {base} its JSON"
        elif flag in self._all_flags:
            cure = "it is a flag of another command"
        else:
            cure = (near := self._nearest(flag, 0.82)) and f"the nearest is {near}"
        self._refuse(flag, origin, cure)

    def _find(self, flag: str) -> Action | None:
        """Every switch has a `--no-` form, so that a command line can undo a file."""
        switch = self._flags.get(flag.replace("--no-", "--", 1))
        action = self._flags.get(flag) or (switch if switch and switch.nargs == 0 else None)
        return None if action and action.dest == "help" else action

    def _choice(self, action: Action) -> object:
        """What a flag settles. Its aliases, and the flags that exclude it, settle the same."""
        groups = (g for g in self._mutually_exclusive_groups if action in g._group_actions)
        return next(groups, action.dest)

    def _read_command_line(self, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        words = []
        for word in map(vllm.respell, args[:end]):
            name, equals, value = word.partition("=")
            flag = as_flag(name) if name.startswith("--") else name
            if not re.fullmatch(r"--?[a-zA-Z][\w.-]*", name):
                words.append(word)
            elif not (action := self._find(flag)):
                self._refuse_flag(name if name in self._secrets else flag)
            elif flag in self._flags or not equals:
                self._settled.add(self._choice(action))
                words += [flag + equals + value] if flag in self._flags else []
                # With --model, a stray word must not pass for MODEL.
                self._actions[:] = [
                    a for a in self._actions if a.option_strings or a.dest != action.dest
                ]
            else:
                self.error(f"{flag} takes no value")
        return words + args[end:]

    def _environment(self) -> Iterator[Setting]:
        for setting in from_environment(os.environ):
            if self._find(setting.flag):
                yield setting
            elif setting.flag not in self._all_flags and (near := self._nearest(setting.flag, 0.9)):
                warning = f"{setting.origin} sets no flag. The nearest is {near}."
                print(f"kvplane: {warning}", file=sys.stderr)

    def _vllm_environment(self) -> Iterator[Setting]:
        for name, flag in _VLLM_VARIABLES.items():
            if flag in self._flags and os.environ.get(name):
                yield Setting(flag, os.environ[name].strip(), name)

    def _apply(self, settings: Iterable[Setting], parsed: Namespace) -> None:
        """Take from one source what no earlier source has settled."""
        taken: dict[object, str] = {}
        for setting in settings:
            if not (action := self._find(flag := setting.flag)):
                self._refuse_flag(flag, setting.origin)
                continue
            choice, place = self._choice(action), f"{setting.origin}: {flag}"
            if choice in self._settled:
                continue
            if not setting.value:
                # A secret or a path that went missing must not open the door.
                if _SECRET.fullmatch(flag) or _GUARD.fullmatch(flag):
                    raise UserError(f"{place} is empty. Give it a value, or leave it out.")
                continue
            if choice in taken:
                raise UserError(f"{place} sets the same as {taken[choice]}. Keep one.")
            try:
                self._set(action, setting, parsed)
            except ArgumentTypeError as error:
                raise UserError(f"{place}: {error}. See `{self.prog} --help`.") from None
            taken[choice] = setting.origin
            parsed.origins[flag] = setting.origin
        self._settled.update(taken)

    def _set(self, action: Action, setting: Setting, parsed: Namespace) -> None:
        flag, together = setting.flag, action.nargs not in (None, "?", 0)
        texts = _texts(setting.value, several=together or isinstance(action, _AppendAction))
        if action.nargs == 0:
            if (text := texts[0].strip().lower()) not in _YES + _NO:
                raise ArgumentTypeError("give true or false")
            opposite = flag.replace("--no-", "--") if "--no-" in flag else f"--no-{flag[2:]}"
            if (meant := flag if text in _YES else opposite) in self._flags:
                self._flags[meant](self, parsed, [], meant)
            return
        if action.nargs == "?" and texts[0].lower() in ("true", "false"):  # `hf-token: true`
            if texts[0].lower() == "true":
                action(self, parsed, action.const, flag)
            return
        values = [_convert(action, text, bool(_SECRET.fullmatch(flag))) for text in texts]
        for value in values:
            self._check_value(action, value, setting.origin)
        for value in [values] if together else values:
            action(self, parsed, value, flag)

    def _nearest(self, flag: str, cutoff: float) -> str:
        return "".join(difflib.get_close_matches(flag, self._flags, n=1, cutoff=cutoff))


def _secrets(args: Iterable[str]) -> Iterator[str]:
    """The values of a command line's secret flags, however misplaced those are."""
    flag = ""
    for word in args:
        if word.startswith("--"):
            name, _, word = word.partition("=")
            flag = as_flag(name)
        if word and _SECRET.fullmatch(flag):
            yield word
            flag = flag if flag == "--api-key" else ""  # the only one that takes several


def _config_path(words: list[str], parsed: Namespace) -> str | None:
    finder = Parser(add_help=False, prog="kvplane")
    finder.add_argument("--config", default=getattr(parsed, "config", None))
    path: str | None = ArgumentParser.parse_known_args(finder, words)[0].config
    return path


def _texts(value: str | list[str], several: bool) -> list[str]:
    if isinstance(value, list):
        if len(value) > 1 and not several:
            raise ArgumentTypeError("give one value, not a list")
        return value
    if several and value.startswith('["'):
        with suppress(ValueError):
            return [str(item) for item in json.loads(value)]
        raise ArgumentTypeError('give one value, or a JSON list like ["a", "b"]')
    return [value]


def _convert(action: Action, text: str, secret: bool) -> Any:
    shown = "the value" if secret else repr(text)
    try:
        return action.type(text) if callable(action.type) else text
    except ArgumentTypeError as error:
        message = str(error).replace(repr(text), shown)
        raise ArgumentTypeError(message.replace(text, "***") if secret else message) from None
    except (TypeError, ValueError):
        raise ArgumentTypeError(f"{shown} is not valid") from None
