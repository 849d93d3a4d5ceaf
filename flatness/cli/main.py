"""The command line."""

import sys
from typing import Annotated, Any

import typer
from typer import Exit, Option, Typer

import flatness
from flatness.cli import checking, measuring, operating, resources, studying
from flatness.errors import FlatnessError, exiting_on_errors
from flatness.machine import collect_rarely

cli = Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

for command in (measuring.measure, checking.check, measuring.landscape, studying.study, studying.compare):
    cli.command(rich_help_panel="Measure")(command)
for group in resources.GROUPS:
    cli.add_typer(group, rich_help_panel="Stored on a server")
for name in ("serve", "worker", "workers", "doctor", "cleanup", "backup", "restore"):
    cli.command(rich_help_panel="Run a service")(getattr(operating, name))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(flatness.__version__)
        raise Exit


@cli.callback()
def _main(version: Annotated[bool, Option("--version", callback=_print_version, is_eager=True)] = False) -> None:
    """How robust an image classifier is, and how flat its minimum. Each option is also a FLATNESS_* variable."""


def _read_variables(command: Any) -> None:
    for parameter in command.params:
        if parameter.param_type_name == "option" and parameter.name not in ("version", "replace", "baseline"):
            parameter.show_envvar = False
            parameter.envvar = f"FLATNESS_{parameter.opts[0].lstrip('-').replace('-', '_').upper()}"
    for inner in getattr(command, "commands", {}).values():
        _read_variables(inner)


def main() -> None:
    collect_rarely()
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # not every terminal can show ε
    command = typer.main.get_command(cli)
    _read_variables(command)
    with exiting_on_errors():
        try:
            status = command.main(prog_name="flatness", standalone_mode=False)
        except Exception as error:
            if not hasattr(error, "format_message"):  # a mistake in the command line has one
                raise
            if not error.format_message():  # the help has been shown
                sys.exit(2)
            raise FlatnessError("invalid_request", f"{error.format_message().rstrip('.')}. See --help.") from None
    sys.exit(status or 0)
