"""The option types, options and checks that several commands share."""

import sys
from importlib.util import find_spec
from pathlib import Path

import click

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
NEW_FOLDER = click.Path(file_okay=False, path_type=Path)
COUNT = click.IntRange(min=1)

device = click.option("--device", help="[default: a GPU if there is one]")
quantize = click.option(
    "--quantize", type=click.Choice(["4bit", "8bit"]), help="Through bitsandbytes."
)
target_modules = click.option("--target-modules", metavar="A,B", help="[default: PEFT's]")


def echo_text(text: str) -> None:
    """Print text that holds client ids, which may be in a script that the terminal can't encode."""
    encoding = sys.stdout.encoding or "utf-8"
    click.echo(text.encode(encoding, "backslashreplace").decode(encoding))


def require_llm_extra(purpose: str) -> None:
    """Refuse to go on without the packages that language models need."""
    if not all(map(find_spec, ("transformers", "peft", "matplotlib"))):
        raise click.ClickException(f"{purpose} needs: pip install 'fedsafe-plugins[llm]'")
