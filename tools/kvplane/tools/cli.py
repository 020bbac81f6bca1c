"""The `kvplane` command. Nothing heavy is imported until the arguments are known to be good."""

import argparse
import difflib
import importlib
import os
import sys
from typing import Any, NoReturn

from kvplane.contract.errors import UserError
from kvplane.tools import flags, simulation_flags

_INTERRUPTED = 130
_BROKEN_PIPE = 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Refuse an unknown flag in the command that got it, which knows the names near it."""
        parsed, unknown = super().parse_known_args(args, namespace)
        for flag in (word.partition("=")[0] for word in unknown if word.startswith("--")):
            close = difflib.get_close_matches(flag, self._option_string_actions, n=1, cutoff=0.7)
            self.error(
                f"there is no flag {flag}" + (f"; the nearest is {close[0]}" if close else "")
            )
        return parsed, unknown


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:
        from importlib.metadata import version

        print(f"kvplane {version('kvplane')}")
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="kvplane", description="Serve language models, and explain every scheduling decision."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    serve = command("serve", "Run a scheduler and a node on this machine.")
    flags.add_model(serve)
    flags.add_api(serve)
    flags.add_engine(serve, scheduler_timeout_s=5)
    flags.add_policy(serve)
    flags.add_db(serve)

    scheduler = command("scheduler", "Run the control plane alone.")
    flags.add_host(scheduler)
    flags.add_port(scheduler, "--port", flags.SCHEDULER_PORT, "gRPC port")
    flags.add_policy(scheduler)
    flags.add_db(scheduler)

    node = command("node", "Run the data plane alone.")
    flags.add_model(node)
    flags.add_scheduler(node)
    flags.add_api(node)
    flags.add_engine(node, scheduler_timeout_s=0.2)

    generate = command("generate", "Print completions, by the same path as `serve`, and exit.")
    flags.add_model(generate)
    generate.add_argument("prompts", metavar="PROMPT", nargs="+", help="text to complete")
    flags.add_sampling(generate)
    flags.add_engine(generate, scheduler_timeout_s=5)
    flags.add_policy(generate)
    generate.add_argument("--db", metavar="URL", help="keep the audit here (default: keep none)")

    scenario = command("scenario", "Run a scheduling scenario with a fake model.")
    scenario.add_argument("file", metavar="FILE", help="a scenario in JSON")
    flags.add_json(scenario, "print one JSON object for each step")

    simulation_flags.add_simulate(command("simulate", "Run a workload trace on a simulated clock."))
    simulation_flags.add_calibrate(
        command("calibrate", "Measure a model's step cost for `simulate`.")
    )

    explain = command("explain", "Tell one request's story from the audit.")
    explain.add_argument("id", metavar="ID", help="a response's id, or a caller's own request id")
    flags.add_db(explain)
    flags.add_json(explain, "print one JSON object for each request")

    db = command("db", "Manage the audit database.")
    db.add_argument("action", choices=["upgrade"], help="create the schema or bring it up to date")
    flags.add_db(db)
    return parser


def run(argv: list[str]) -> int:
    """Run a command and return its exit status."""
    try:
        args = build_parser().parse_args(argv)
        status: int = importlib.import_module(f"kvplane.tools.commands.{args.command}").run(args)
        sys.stdout.flush()
    except UserError as error:
        print(f"kvplane: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exit flushes again
        return _BROKEN_PIPE
    return status


def main() -> NoReturn:
    sys.exit(run(sys.argv[1:]))
