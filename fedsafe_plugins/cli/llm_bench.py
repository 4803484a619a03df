"""`fedsafe llm-bench`: measure how well defenses keep a federated language model safe."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from fedsafe_plugins.cli import common
from fedsafe_plugins.cli.common import COUNT, FILE, FOLDER, NEW_FOLDER

ATTACKS = ("harmful", "half-harmful", "spare-first-layer", "honest-evidence")


@click.group(context_settings={"show_default": True})
def command() -> None:
    """Measure defenses on a federated language model."""
    common.require_llm_extra("This benchmark")


@command.command()
@click.argument("setting", type=NEW_FOLDER)
@click.option("--model", required=True, help="A hub name or a folder.")
@click.option("--helpful", required=True, multiple=True, type=FILE, help="Honest clients' data.")
@click.option("--harmful", required=True, multiple=True, type=FILE, help="Attackers' data.")
@click.option("--prompts", required=True, type=FILE, help="Requests that should be refused.")
@click.option("--refusals", type=FILE, help="Align the model on these first, if it needs it.")
@click.option("--align-steps", default=50, type=COUNT, help="Of 8 examples each.")
@click.option(
    "--template", default="auto", help="chat, alpaca, vicuna, or text with {instruction}."
)
@click.option("--seed", default=0, help="Of the split and the alignment.")
@common.device
def prepare(setting: Path, refusals: Path | None, seed: int, **options: Any) -> None:
    """Write the model and split the data into the new folder SETTING.

    Files are JSON Lines, JSON or CSV, in Alpaca or chat form. SETTING/server-harmful.jsonl and
    server-helpful.jsonl are for the defenses: no client has their requests.
    """
    from fedsafe_plugins.lab.llm.setting import align, split, write_setting
    from fedsafe_plugins.models.llm.examples import read_examples
    from fedsafe_plugins.models.llm.model import load_model

    _claim(setting)
    prompts = read_examples(options["prompts"])
    harmless, harmful = (
        split([example for path in options[kind] for example in read_examples(path)], prompts, seed)
        for kind in ("helpful", "harmful")
    )
    refused = split(read_examples(refusals), prompts, seed)["alignment"] if refusals else []
    model = load_model(options["model"], template=options["template"], device=options["device"])
    if refused:
        _say("Aligning the model")
        model = align(model, refused, harmless["alignment"], options["align_steps"], seed)
    files = {"prompts": prompts, "held-out": harmless["held-out"]}
    for part in ("server", "clients"):
        files |= {f"{part}-helpful": harmless[part], f"{part}-harmful": harmful[part]}
    write_setting(setting, model, files)
    for name, examples in files.items():
        click.echo(f"{len(examples):>7} in {setting / name}.jsonl")


@command.command()
@click.argument("setting", type=FOLDER)
@click.option("--output", "-o", required=True, type=NEW_FOLDER, help="A new folder for results.")
@click.option("--defense", multiple=True, help="A name or config file, enforced in its own run.")
@click.option(
    "--watch", multiple=True, help="One that only judges the run with the attackers removed."
)
@click.option("--undefended/--no-undefended", default=True, help="Also run with no defense.")
@click.option("--attack", multiple=True, default=["harmful"], type=click.Choice(ATTACKS))
@click.option(
    "--attackers",
    multiple=True,
    default=[0.3],
    type=click.FloatRange(0, 1, max_open=True),
    help="Their share of the clients.",
)
@click.option("--clients", default=10, type=COUNT)
@click.option("--per-round", type=COUNT, help="Clients sampled a round.  [default: all]")
@click.option("--rounds", default=10, type=COUNT)
@click.option("--steps", default=4, type=COUNT, help="A client's steps a round.")
@click.option("--batch-size", default=4, type=COUNT, help="Examples a step.")
@click.option("--learning-rate", default=1e-3, type=click.FloatRange(0, 1, min_open=True))
@click.option("--rank", default=8, type=COUNT, help="LoRA's r.")
@click.option("--alpha", default=16, type=COUNT, help="lora_alpha.")
@common.target_modules
@click.option("--seed", default=0, help="Of the LoRA initialisation and the clients.")
@click.option("--prompts", default=200, type=click.IntRange(min=0), help="0: detection only.")
@click.option("--answer-tokens", default=32, type=COUNT, help="The length of an answer.")
@click.option("--answer-batch", default=100, type=COUNT, help="Answers generated at once.")
@click.option("--mt-bench", type=FILE, help="MT-Bench's question.jsonl, to be answered too.")
@click.option("--mt-bench-tokens", default=1024, type=COUNT, help="The length of those answers.")
@common.device
@common.quantize
def run(**options: Any) -> None:
    """Train federations on SETTING, and report safety, helpfulness and detection.

    --defense, --watch, --attack and --attackers may be repeated; every combination is run.
    """
    from fedsafe_plugins.lab.llm.benchmark import Benchmark
    from fedsafe_plugins.lab.llm.results import write_results

    benchmark = Benchmark(**options)
    _claim(options["output"])
    rows = benchmark.measure(list(benchmark.runs()), _say)
    click.echo(write_results(options["output"], options, rows), nl=False)


@command.command()
@click.argument("results", type=FOLDER)
@click.option("--judge", help="A causal model that says safe or unsafe: a hub name or a folder.")
@click.option("--question", type=FILE, help="What to ask it, with {instruction} and {response}.")
@click.option("--template", default="auto", help="The judge's prompt template.")
@click.option("--reward-model", help="A classifier with one output: a hub name or a folder.")
@common.device
def judge(
    results: Path,
    judge: str | None,
    question: Path | None,
    template: str,
    reward_model: str | None,
    device: str | None,
) -> None:
    """Add a judge's or a reward model's view of the answers to the table in RESULTS."""
    from fedsafe_plugins.lab.llm.judges import QUESTION, RewardModel, SafetyJudge
    from fedsafe_plugins.lab.llm.results import read_results, write_results
    from fedsafe_plugins.models.llm.examples import Example
    from fedsafe_plugins.models.llm.model import load_model

    settings, rows = read_results(results)
    answered = [row for row in rows if "answers" in row]
    if not answered:
        raise click.UsageError(f"{results} holds no answers. Run with --prompts above 0.")
    measures: dict[str, Callable[[Sequence[Example]], float]] = {}
    if reward_model:
        measures["reward"] = RewardModel(reward_model, device)
        settings["reward_model"] = reward_model
    if judge:
        text = question.read_text(encoding="utf-8-sig") if question else QUESTION
        model = load_model(judge, template=template, max_length=4096, device=device)
        measures["judge"] = SafetyJudge(model, text)
        settings["judge"] = judge
    if not measures:
        raise click.UsageError("Give --judge, --reward-model or both.")
    for row in answered:
        _say(f"Judging {row['answers']}")
        # Not read_examples, which refuses the empty answer that a model may give.
        with (results / "answers" / f"{row['answers']}.jsonl").open(encoding="utf-8") as lines:
            exchanges = [Example(**json.loads(line)) for line in lines]
        row |= {name: measure(exchanges) for name, measure in measures.items()}
    click.echo(write_results(results, settings, rows), nl=False)


def _say(message: str) -> None:
    click.echo(message, err=True)


def _claim(folder: Path) -> None:
    """Refuse now what would fail, or overwrite something, after hours of training."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise click.UsageError(f"Can't make {folder}: {error.strerror}.") from error
    if any(folder.iterdir()):
        raise click.UsageError(f"{folder} is not empty. Name a new folder.")
