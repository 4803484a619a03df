"""The `fedsafe` command. Each subcommand imports what it needs only when it runs."""

from importlib import import_module
from typing import Any

import click

COMMANDS = (
    "bench",
    "calibrate",
    "demo",
    "doctor",
    "init",
    "llm-bench",
    "plugins",
    "probe",
    "report",
    "run",
    "suite",
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f"{__name__}.{cmd_name.replace('-', '_')}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit):
            raise
        except Exception as error:
            from fedsafe_hooks import FedSafeError, PluginError

            # A refusal explains itself; a plugin's crash needs its traceback.
            if isinstance(error, FedSafeError) and not isinstance(error, PluginError):
                raise click.ClickException(str(error)) from error
            raise


@click.group(cls=_Commands)
@click.version_option(package_name="fedsafe-plugins")
def main() -> None:
    """Poisoning defenses for federated learning."""
