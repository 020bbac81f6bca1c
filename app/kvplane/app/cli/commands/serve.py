"""`kvplane serve`"""

from argparse import Namespace

from kvplane.app.cli.commands.node import run_node
from kvplane.app.processes.local_scheduler import local_scheduler
from kvplane.app.settings.audit import retention
from kvplane.app.settings.policy import policy_settings


def run(args: Namespace) -> int:
    scheduler = local_scheduler(policy_settings(args), args.db, retention(args))
    return run_node(args, scheduler, audit_destination=args.db)
