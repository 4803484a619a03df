"""`fedsafe plugins`: what is installed."""

import json
import textwrap
from typing import Any

import click


@click.command("plugins")
@click.argument("names", nargs=-1)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
def command(names: tuple[str, ...], as_json: bool) -> None:
    """List the installed defenses: hooks, options, needs and paper.

    With NAMES, show only those, each with its full description.
    """
    from fedsafe_plugins.loading.describe import describe
    from fedsafe_plugins.loading.entry_points import installed_names

    entries = [describe(name) for name in names or installed_names()]
    if as_json:
        click.echo(json.dumps(entries, indent=2))
    else:
        click.echo("\n\n".join(_text(entry, in_full=bool(names)) for entry in entries))
    if any("error" in entry for entry in entries):
        raise click.exceptions.Exit(1)


def _text(entry: dict[str, Any], in_full: bool) -> str:
    title = f"{click.style(entry['name'], bold=True)} ({entry['package']} {entry['version']})"
    if "error" in entry:
        return "\n".join([title, _row("error", entry["error"])])
    description = entry["description"] if in_full else entry["description"].split("\n\n")[0]
    rows = {
        "hooks": [", ".join(entry["hooks"])],
        "options": [_option(option) for option in entry["options"]] or ["none"],
        "needs": [_needs(entry["needs"], entry["hooks"])],
        "paper": [entry["paper"]] if entry["paper"] else [],
    }
    lines = [
        _row(label if index == 0 else "", text)
        for label, texts in rows.items()
        for index, text in enumerate(texts)
    ]
    return "\n".join([title, textwrap.indent(description, "  "), *lines])


def _row(label: str, text: str) -> str:
    return textwrap.fill(text, 100, initial_indent=f"  {label:<9}", subsequent_indent=" " * 13)


def _option(option: dict[str, Any]) -> str:
    value = " (required)" if option["required"] else f" = {json.dumps(option['default'])}"
    choices = f" [{' | '.join(map(str, option['choices']))}]" if option["choices"] else ""
    description = f"  # {option['description']}" if option["description"] else ""
    return option["name"] + value + choices + description


def _needs(needs: dict[str, Any] | None, hooks: list[str]) -> str:
    if needs is None:
        return "depends on its options"
    parts = [f"{needs['clients']} or more replies a round"]
    if needs["evidence"]:
        parts.append(f"evidence from clients ({', '.join(needs['evidence'])})")
    elif "record_training" in hooks:
        parts.append("can use evidence from clients")
    if needs["exchange"]:
        parts.append("a second exchange with clients")
    if needs["server_model"]:
        parts.append("a model on the server")
    if needs["server_data"]:
        parts.append("clean examples on the server")
    return "; ".join(parts)
