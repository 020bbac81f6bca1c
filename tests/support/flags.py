"""A command's settings, laid flat under the names of their flags."""

from types import SimpleNamespace

from kvplane.app.cli import main, parser
from kvplane.app.settings.flags import Group

COMMANDS = dict(main.COMMANDS.commands())


def flags_of(argv):
    invocation = parser.read(main.COMMANDS, argv)
    values = dict(_flat(invocation.group, invocation.settings()))
    return SimpleNamespace(**values, origins=invocation.origins)


def _flat(group, built):
    for keyword, member in group.members.items():
        value = built.given.get(keyword) if hasattr(built, "given") else getattr(built, keyword)
        if isinstance(member, Group):
            yield from _flat(member, value)
        else:
            yield member.name.lstrip("-").lower().replace("-", "_"), value
