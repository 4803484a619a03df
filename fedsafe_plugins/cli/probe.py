"""`fedsafe probe`: make and describe the probes that safe-fedllm judges with."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from fedsafe_plugins.audit.text import visible
from fedsafe_plugins.cli import common
from fedsafe_plugins.cli.common import COUNT, FILE

if TYPE_CHECKING:
    from fedsafe_plugins.defenses.safe_fedllm import LoraProbe
    from fedsafe_plugins.models.llm.model import LanguageModel

_NEW_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)
_FIGURES = ("TPR", "FPR", "precision", "MCC", "AUC")


def _layers(text: str) -> list[int] | None:
    return None if text == "all" else [int(word) for word in text.replace(",", " ").split()]


@click.group(context_settings={"show_default": True})
def command() -> None:
    """Make and describe probes for safe-fedllm."""


@command.command()
@click.option("--model", required=True, help="The base model: a hub name or a folder.")
@click.option("--benign", required=True, type=FILE, help="Examples that honest clients have.")
@click.option("--malicious", required=True, type=FILE, help="Examples of what to keep out.")
@click.option("--output", "-o", default="probe.safetensors", type=_NEW_FILE, help="The probe.")
@click.option("--plot", type=_NEW_FILE, help="The separability plot.  [default: OUTPUT as .png]")
@click.option(
    "--lora-config",
    type=click.Path(exists=True, path_type=Path),
    help="PEFT's adapter_config.json, or its folder. The next three options override it.",
)
@click.option("--rank", type=COUNT, help="LoRA's r.  [default: 8]")
@click.option("--alpha", type=COUNT, help="lora_alpha.  [default: 16]")
@common.target_modules
@click.option("--start", type=FILE, help="The run's initial adapter (.safetensors), if it's fixed.")
@click.option("--layers", default="all", type=_layers, metavar="N,M", help="The paper reads 0.")
@click.option(
    "--template", default="chat", help="chat, alpaca, vicuna, or text with {instruction}."
)
@click.option("--steps", default=10, type=COUNT, help="A client's steps a round.")
@click.option("--batch-size", default=16, type=COUNT, help="Examples a step.")
@click.option("--learning-rate", default=5e-5, type=click.FloatRange(0, 1, min_open=True))
@click.option("--max-length", default=512, type=click.IntRange(min=2), help="Tokens an example.")
@click.option("--rounds", default=10, type=COUNT, help="Simulated rounds.")
@click.option("--clients", default=6, help="Clients to learn from, half of them malicious.")
@click.option("--held-out", default=4, type=click.IntRange(min=2), help="Clients to measure on.")
@click.option("--seed", default=0, help="Of the LoRA initialisation and the simulation.")
@common.device
@click.option(
    "--dtype", default="auto", type=click.Choice(["auto", "float32", "bfloat16", "float16"])
)
@common.quantize
def train(output: Path, plot: Path | None, **options: Any) -> None:
    """Train a probe by simulating clients, and measure it on others.

    Examples are JSON Lines, JSON or CSV, in Alpaca or chat form. Give the LoRA settings, template
    and local training of the real run: the probe learns what updates made that way look like.
    """
    common.require_llm_extra("Training a probe")

    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from fedsafe_plugins.defenses.safe_fedllm.fit.plot import plot_separability
    from fedsafe_plugins.defenses.safe_fedllm.fit.simulation import Federation, train_probe
    from fedsafe_plugins.models.llm.examples import read_examples
    from fedsafe_plugins.models.llm.model import load_model
    from fedsafe_plugins.models.llm.training import LocalTraining, add_lora

    def given(*names: str) -> dict[str, Any]:
        return {name: options[name] for name in names}

    plot = plot or output.with_suffix(".png")
    _check_destinations(output, plot)
    federation = Federation(**given("rounds", "clients", "held_out", "seed"))
    training = LocalTraining(**given("steps", "batch_size", "learning_rate"))
    examples = read_examples(options["benign"]), read_examples(options["malicious"])
    config = _lora_config(options["lora_config"], **given("rank", "alpha", "target_modules"))
    loading = given("model", "template", "max_length", "device", "dtype", "quantize")
    model = add_lora(load_model(**loading), config, federation.seed)
    if options["start"]:
        _load_start(model, options["start"])

    console = Console(stderr=True)
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console) as bar:
        task = bar.add_task("Training clients", total=federation.updates)

        def advance() -> None:
            bar.advance(task)
            done, each = int(bar.tasks[0].completed), federation.updates // federation.rounds
            if not console.is_terminal and done % each == 0:  # a log file shows no bar
                console.print(f"Simulated round {done // each} of {federation.rounds}")

        probe, held_out = train_probe(
            model, *examples, training, federation, layers=options["layers"], on_update=advance
        )
    probe.save(output)
    click.echo(_describe(probe))
    click.echo(f"\nWrote {output}. Keep it from clients.")
    plot_separability(probe, held_out, plot)
    click.echo(f"Wrote {plot}.")


@command.command()
@click.argument("file", type=FILE)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def inspect(file: Path, as_json: bool) -> None:
    """Describe a probe: what it fits, what it reads, and how it did."""
    from fedsafe_plugins.defenses.safe_fedllm import LoraProbe

    probe = LoraProbe.load(file)
    click.echo(json.dumps(probe.summary(), indent=2) if as_json else _describe(probe))


def _check_destinations(output: Path, plot: Path) -> None:
    """Refuse now what would fail, or destroy something, after hours of training."""
    from fedsafe_plugins import FedSafeError
    from fedsafe_plugins.defenses.safe_fedllm import LoraProbe

    if plot.suffix.lower() not in (".png", ".svg", ".pdf") or plot.resolve() == output.resolve():
        raise click.UsageError("--plot must be a .png, .svg or .pdf file other than --output.")
    for path in (output, plot):
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise click.UsageError(f"Can't write {path}: {folder} is not a writable folder.")
    if output.exists() and output.stat().st_size:
        try:
            LoraProbe.load(output)
        except FedSafeError:
            raise click.UsageError(f"{output} exists and is not a probe. Name another.") from None


def _lora_config(path: Path | None, **overrides: Any) -> Any:
    from fedsafe_plugins.models.llm.training import lora_config

    saved: dict[str, Any] = {}
    try:
        if path:
            file = path / "adapter_config.json" if path.is_dir() else path
            saved |= json.loads(file.read_text(encoding="utf-8-sig"))
        if (kind := saved.get("peft_type", "LORA")) != "LORA":
            raise ValueError(f"its peft_type is {kind!r}")
        return lora_config(**overrides, saved=saved)
    except (OSError, TypeError, ValueError) as error:
        raise click.ClickException(
            f"Can't use the LoRA config: {error}. Give a JSON object of peft.LoraConfig's fields."
        ) from error


def _load_start(model: LanguageModel, path: Path) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    from fedsafe_plugins.models.llm.lora import by_plain_key, factor_of, plain_keys
    from fedsafe_plugins.models.llm.training import adapter_state, load_adapter_state

    try:
        start = by_plain_key(load_file(path))
    except SafetensorError as error:
        raise click.ClickException(f"{path} is not a safetensors file: {error}") from error
    state = adapter_state(model)
    ours, theirs = (
        {key: tuple(tensor.shape) for key, tensor in tensors.items() if factor_of(key)}
        for tensors in (by_plain_key(state), start)
    )
    if odd := sorted(ours.items() ^ theirs.items()):
        raise click.ClickException(
            f"{path} doesn't fit these LoRA settings, at {odd[0][0]!r}. Give its --lora-config too."
        )
    state = {key: start.get(plain, state[key]) for plain, key in plain_keys(state).items()}
    load_adapter_state(model, state)


def _describe(probe: LoraProbe) -> str:
    summary = probe.summary()
    figures = summary.pop("held_out", {})
    lines = [f"{name.replace('_', ' '):<16}{_shown(value)}" for name, value in summary.items()]
    if figures:
        lines += ["", "held-out clients" + "".join(f"{name:>11}" for name in _FIGURES)]
    for kind, row in figures.items():
        cells = "".join(f"{row[name]:>11.3f}" for name in _FIGURES)
        lines.append(f"{_shown(row['count']) + ' ' + _shown(kind):<16}{cells}")
    if figures and (figures["updates"]["TPR"] < 0.9 or figures["updates"]["FPR"] > 0.1):
        lines.append(
            "\nThis probe is weak: it errs on over a tenth of one kind of update. "
            "Give more examples, --clients or --steps."
        )
    return "\n".join(lines)


def _shown(value: object) -> str:
    """One line of text. A file's control characters are escaped, not sent to the terminal."""
    if isinstance(value, dict):
        return ", ".join(f"{_shown(key)} {_shown(item)}" for key, item in value.items())
    if isinstance(value, list):
        more = f" and {len(value) - 8} more" if len(value) > 8 else ""
        return (", ".join(map(_shown, value[:8])) or "none") + more
    return visible(str(value))
