"""The `kvplane` command. Nothing heavy is imported until the arguments are known to be good."""

import importlib
import os
import re
import signal
import sys
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from kvplane.app.cli import extras
from kvplane.app.cli.parser import Command, Invocation, Menu, UnsupportedError, read
from kvplane.app.settings import audit, model, policy, serving, tools, vllm
from kvplane.app.settings.flags import group_of
from kvplane.common import descriptors
from kvplane.common.errors import UserError

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

_INTERRUPTED = 130
_BROKEN_PIPE = 141

_AUDIT = {
    "verify": Command(
        "Check the chain, the rows and every plan. Exit 1 on a fault.", audit.VerifySettings
    ),
    "export": Command("Print the audit as JSON lines.", audit.ExportSettings),
    "prune": Command("Delete what is old. The rest still verifies.", audit.PruneSettings),
}
_POLICY = {
    "list": Command("List the policies, and why any cannot run.", policy.ListPoliciesSettings),
    "check": Command(
        "Try a package's policy on random cases. Exit 1 on a fault.", policy.CheckPolicySettings
    ),
}
_DB = {"upgrade": Command("Create the schema, or bring it up to date.", audit.DatabaseSettings)}

# The module of the same name in commands/ has the `run` that takes a command's settings.
_COMMANDS: dict[str, Command | Menu] = {
    "serve": Command(
        "Run a scheduler and a node on this machine.", serving.ServeSettings, takes_vllm_flags=True
    ),
    "scheduler": Command("Run the control plane alone.", serving.SchedulerSettings),
    "node": Command("Run the data plane alone.", serving.NodeSettings, takes_vllm_flags=True),
    "router": Command(
        "Serve many nodes as one.", serving.RouterSettings, passes_over=(vllm.AUTO_TOOL_CHOICE,)
    ),
    "nodes": Command("List a router's nodes, with their state and load.", serving.NodesSettings),
    "generate": Command(
        "Print completions, by the same path as `serve`, and exit.", serving.GenerateSettings
    ),
    "run-batch": Command(
        "Answer a file of requests in OpenAI's batch format, and exit.",
        serving.RunBatchSettings,
        takes_vllm_flags=True,
    ),
    "scenario": Command("Run a scheduling scenario with a fake model.", tools.ScenarioSettings),
    "policy": Menu("List the scheduling policies, or check one.", _POLICY),
    "doctor": Command("Report versions and the back end, and check it.", model.DoctorSettings),
    "fit": Command(
        "Say what a model needs of a GPU, and how many requests fit.",
        model.FitSettings,
        takes_vllm_flags=True,
        passes_over=serving.flags_that_fit_ignores(),
    ),
    "simulate": Command("Run a workload trace on a simulated clock.", tools.SimulateSettings),
    "calibrate": Command("Measure a model's step cost for `simulate`.", tools.CalibrateSettings),
    "bench": Command(
        "Load a server, and report latency and attainment per class.", tools.BenchSettings
    ),
    "explain": Command(
        "Say where a request's time went, and who took its place.", audit.ExplainSettings
    ),
    "requests": Command("List the requests in the audit, or their totals.", audit.RequestsSettings),
    "audit": Menu("Verify, export or prune the audit.", _AUDIT),
    "replay": Command("Simulate the recorded traffic under other settings.", tools.ReplaySettings),
    "db": Menu("Manage the audit database.", _DB),
    "ui": Command("Serve a timeline of the audit, for a browser.", serving.UiSettings),
}
COMMANDS = Menu("Serve language models, and explain every scheduling decision.", _COMMANDS)


def parse(argv: Sequence[str]) -> Any:
    """The settings of the command that `argv` names."""
    return read(COMMANDS, argv).settings()


def run(argv: Sequence[str]) -> int:
    """Run a command and return its exit status."""
    origins: dict[str, str] = {}
    try:
        invocation = _read_naming_every_problem(argv)
        origins = invocation.origins
        settings = invocation.settings()
        module = importlib.import_module(f"kvplane.app.cli.commands.{argv[0].replace('-', '_')}")
        status: int = module.run(settings)
        sys.stdout.flush()
    except UserError as error:
        print(f"kvplane: {error}{_origins(str(error), origins)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exit flushes again
        return _BROKEN_PIPE
    return status


def _read_naming_every_problem(argv: Sequence[str]) -> Invocation:
    try:
        return read(COMMANDS, argv)
    except UnsupportedError as error:
        runs_a_model = "MODEL" in error.values and argv[0] not in ("fit", "router")
        if not runs_a_model or extras.missing_for_node():
            raise
        from kvplane.app.processes.preparing import with_problems_of

        named = group_of(model.ModelSettings).build(error.values)
        raise with_problems_of(named, error.values.get("--max-model-len"), error) from None


def _origins(message: str, origins: dict[str, str]) -> str:
    """A message may name a flag that is nowhere on the command line."""
    named = dict.fromkeys(re.findall(r"--[\w-]+", message))
    return "".join(f" {flag} comes from {origins[flag]}." for flag in named if flag in origins)


def run_as_child(parent: "Connection", argv: Sequence[str]) -> NoReturn:
    """For a `Child`, such as the node of `calibrate`. It gets SIGTERM when the parent hangs up."""

    def await_hang_up() -> None:
        parent.poll(timeout=None)
        os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=await_hang_up, daemon=True).start()
    sys.exit(run(argv))


def main() -> NoReturn:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    descriptors.raise_limit()
    sys.exit(run(sys.argv[1:]))
