"""The `kvplane` command. Nothing heavy is imported until the arguments are known to be good."""

import argparse
import importlib
import os
import re
import sys
from typing import NoReturn

from kvplane.app.cli.parser import Parser
from kvplane.app.settings import (
    api,
    audit,
    bench,
    common,
    doctor,
    engine,
    fleet,
    model,
    observability,
    policy,
    sampling,
    security,
    simulation,
    vllm,
)
from kvplane.common.errors import UserError

_INTERRUPTED = 130
_BROKEN_PIPE = 141


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> None:
        from importlib.metadata import version

        print(f"kvplane {version('kvplane')}")
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="kvplane", description="Serve language models, and explain every scheduling decision."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    serve = command("serve", "Run a scheduler and a node on this machine.")
    _add_node(serve, scheduler_timeout_s=5)
    policy.add_policy(serve)
    audit.add_db(serve)
    audit.add_retention(serve)

    scheduler = command("scheduler", "Run the control plane alone.")
    common.add_host(scheduler)
    common.add_port(scheduler, "--port", fleet.SCHEDULER_PORT, "gRPC port")
    policy.add_policy(scheduler)
    audit.add_db(scheduler)
    audit.add_retention(scheduler)
    security.add_scheduler(scheduler)
    observability.add_telemetry(scheduler, requests=False)

    node = command("node", "Run the data plane alone.")
    _add_node(node, scheduler_timeout_s=0.2)
    fleet.add_scheduler(node)
    security.add_scheduler_access(node)

    generate = command("generate", "Print completions, by the same path as `serve`, and exit.")
    _add_engine(generate, scheduler_timeout_s=5)
    generate.add_argument("prompts", metavar="PROMPT", nargs="+", help="text to complete")
    sampling.add_sampling(generate)
    policy.add_policy(generate)
    generate.add_argument("--db", metavar="URL", help="keep the audit here (default: keep none)")

    scenario = command("scenario", "Run a scheduling scenario with a fake model.")
    scenario.add_argument("file", metavar="FILE", help="a scenario in JSON")
    common.add_json(scenario, "print one JSON object for each step")

    doctor.add_doctor(command("doctor", "Report versions and the back end, and check it."))
    model.add_fit(command("fit", "Say what a model needs of a GPU, and how many requests fit."))
    simulation.add_simulate(command("simulate", "Run a workload trace on a simulated clock."))
    simulation.add_calibrate(command("calibrate", "Measure a model's step cost for `simulate`."))
    bench.add_bench(command("bench", "Load a server, and report latency and attainment per class."))
    audit.add_commands(command)
    observability.add_ui(command)
    parser.add_config()
    return parser


def _add_engine(parser: argparse.ArgumentParser, scheduler_timeout_s: float) -> None:
    model.add_model(parser)
    engine.add_engine(parser)
    fleet.add_scheduler_timeout(parser, scheduler_timeout_s)
    audit.add_spool(parser)


def _add_node(parser: argparse.ArgumentParser, scheduler_timeout_s: float) -> None:
    _add_engine(parser, scheduler_timeout_s)
    api.add_api(parser)
    fleet.add_lifecycle(parser)
    security.add_node(parser)
    observability.add_telemetry(parser, requests=True)
    vllm.add_vllm(parser)


def run(argv: list[str]) -> int:
    """Run a command and return its exit status."""
    args = argparse.Namespace(origins={})
    try:
        args = build_parser().parse_args(argv)
        observability.export_telemetry(args)
        status: int = importlib.import_module(f"kvplane.app.cli.commands.{args.command}").run(args)
        sys.stdout.flush()
    except UserError as error:
        print(f"kvplane: {error}{_origins(str(error), args.origins)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exit flushes again
        return _BROKEN_PIPE
    return status


def _origins(message: str, origins: dict[str, str]) -> str:
    """A message may name a flag that is nowhere on the command line."""
    named = dict.fromkeys(re.findall(r"--[\w-]+", message))
    return "".join(f" {flag} comes from {origins[flag]}." for flag in named if flag in origins)


def main() -> NoReturn:
    sys.exit(run(sys.argv[1:]))
