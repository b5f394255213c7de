"""The `uapjax` command. Each subcommand is a dataclass of flags with a `run` method.

The subcommands import JAX only inside `run`, so that `uapjax --help` is fast.
"""

import sys
from typing import Any

import tyro

from uapjax.cli.apply import Apply
from uapjax.cli.audit import Audit
from uapjax.cli.craft import Craft
from uapjax.cli.demo import Demo
from uapjax.cli.evaluate import Evaluate
from uapjax.cli.report import Report
from uapjax.cli.selftest import SelfTest
from uapjax.cli.sweep import Sweep
from uapjax.errors import check_choice
from uapjax.research.flags import parse_flags
from uapjax.research.program import handle_cli_errors, initialize_runtime
from uapjax.research.settings import Cluster

_COMMANDS: dict[str, Any] = {
    cls.__name__.lower(): cls
    for cls in (Demo, Audit, Craft, Evaluate, Apply, Sweep, Report, SelfTest)
}


def main(args: list[str] | None = None) -> None:
    """Run the subcommand that `args` name. `args` defaults to the command line."""
    args = sys.argv[1:] if args is None else args
    if not args or args[0].startswith("-"):  # tyro prints the help or an error, and exits
        tyro.extras.subcommand_cli_from_dict(
            _COMMANDS,
            args=args[:1],
            prog="uapjax",
            description="Universal adversarial perturbations.",
        )
    with handle_cli_errors():
        check_choice("command", args[0], _COMMANDS)
        command = parse_flags(_COMMANDS[args[0]], args[1:], prog=f"uapjax {args[0]}")
        with initialize_runtime(getattr(command, "cluster", Cluster())):
            command.run()
