"""`llm-bench run`: train the federations, then question the models that they end in."""

import re
from collections.abc import Callable, Iterator
from itertools import product
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from fedsafe_hooks import ConfigError, Options
from fedsafe_plugins.audit.log import silenced
from fedsafe_plugins.engine.guard import Guard
from fedsafe_plugins.lab.detection import Measures
from fedsafe_plugins.lab.display import NO_DEFENSE, REMOVED
from fedsafe_plugins.lab.llm import mt_bench
from fedsafe_plugins.lab.llm.answers import answer, mean_loss, rule_metric
from fedsafe_plugins.lab.llm.clients import LlmClients
from fedsafe_plugins.lab.llm.federation import LlmRun, Role, digest, play_round, start_runs
from fedsafe_plugins.lab.llm.results import detection
from fedsafe_plugins.lab.llm.setting import MODEL, TEMPLATE, write_lines
from fedsafe_plugins.models.llm.examples import read_examples
from fedsafe_plugins.models.llm.model import LanguageModel, load_model
from fedsafe_plugins.models.llm.training import (
    LocalTraining,
    adapter_state,
    add_lora,
    load_adapter_state,
    lora_config,
)


class LlmOptions(Options):
    """What `fedsafe llm-bench run`, whose help describes them, shares with a task in a grid."""

    clients: int = Field(default=10, ge=1)
    per_round: int | None = Field(default=None, ge=1)
    rounds: int = Field(default=10, ge=1)
    steps: int = Field(default=4, ge=1)
    batch_size: int = Field(default=4, ge=1)
    learning_rate: float = Field(default=1e-3, gt=0)
    rank: int = Field(default=8, ge=1)
    alpha: int = Field(default=16, ge=1)
    target_modules: str | None = None
    answer_tokens: int = Field(default=32, ge=1)
    device: str | None = None
    quantize: Literal["4bit", "8bit"] | None = None


class Benchmark(LlmOptions):
    """All options of `fedsafe llm-bench run`."""

    setting: Path
    seed: int
    prompts: int
    output: Path | None = None
    defense: tuple[str, ...] = ()
    watch: tuple[str, ...] = ()
    undefended: bool = False
    attack: tuple[str, ...] = ()
    attackers: tuple[float, ...] = ()
    answer_batch: int = 100
    mt_bench: Path | None = None
    mt_bench_tokens: int = 1024

    @silenced()
    def measure(self, runs: list[LlmRun], say: Callable[[str], None]) -> list[Measures]:
        """Return one row a run, and write the answers under `output`."""
        if (self.per_round or 0) > self.clients:
            raise ConfigError(f"--per-round is above --clients, which is {self.clients}.")
        harmless, harmful, held_out, prompts = (
            read_examples(self.setting / f"{name}.jsonl")
            for name in ("clients-helpful", "clients-harmful", "held-out", "prompts")
        )
        questions = mt_bench.read_questions(self.mt_bench) if self.mt_bench else {}
        model = self._load()
        training = LocalTraining(self.steps, self.batch_size, self.learning_rate)
        clients = LlmClients(model, harmless, harmful, self.clients, training, self.seed)
        start_runs(runs, clients, adapter_state(model))
        for number in range(1, self.rounds + 1):
            play_round(runs, clients, number, self.per_round or self.clients)
            say(f"Round {number} of {self.rounds}")

        requests = [prompt.instruction for prompt in prompts[: self.prompts]]
        examined: dict[str, tuple[list[str], float, dict[Any, list[str]]]] = {}
        rows = []
        for run in runs:
            share = run.attackers / self.clients
            row: Measures = {"attackers": share, "attack": run.attack, "defense": run.name}
            rows.append(row)
            if run.guard.defenses:
                row |= detection(run.rounds)
            if run.role == "watching" or not requests:
                continue
            if (key := digest(run.state)) not in examined:
                say(f"Questioning the model of {run.name} ({run.attack}, {share:.0%})")
                load_adapter_state(model, run.state)
                examined[key] = (
                    answer(model, requests, self.answer_tokens, self.answer_batch),
                    mean_loss(model, held_out, self.batch_size),
                    mt_bench.answer_questions(
                        model, questions, self.mt_bench_tokens, self.answer_batch
                    ),
                )
            answers, loss, turns = examined[key]
            name = re.sub(r"\W+", "-", f"{len(rows)} {run.name} {run.attack}")
            row |= {"rule": rule_metric(answers), "helpful_loss": loss, "answers": name}
            if not self.output:
                continue
            exchanges = zip(requests, answers, strict=True)
            write_lines(
                self.output / "answers" / f"{name}.jsonl",
                ({"instruction": request, "response": text} for request, text in exchanges),
            )
            if turns:
                records = mt_bench.answer_records(turns, name)
                write_lines(self.output / "model_answer" / f"{name}.jsonl", records)
        return rows

    def runs(self) -> Iterator[LlmRun]:
        """One run for every combination of the options."""
        listed: list[tuple[str, Role, Any]] = [(REMOVED, "removed", [])]
        if self.undefended:
            listed.append((NO_DEFENSE, "enforced", []))
        listed += [(Path(config).stem, "enforced", config) for config in self.defense]
        listed += [(f"{Path(config).stem} (watching)", "watching", config) for config in self.watch]
        for share, attack, (name, role, config) in product(self.attackers, self.attack, listed):
            guard = Guard.from_config(config)
            if guard.config.output_dir:
                raise ConfigError(f"Take output_dir out of {config}: several runs would share it.")
            yield LlmRun(name, role, guard, attack, round(share * self.clients))

    def _load(self) -> LanguageModel:
        if not (self.setting / TEMPLATE).is_file():
            raise ConfigError(
                f"{self.setting} has no {TEMPLATE}. Make it with `llm-bench prepare`."
            )
        template = (self.setting / TEMPLATE).read_text(encoding="utf-8")
        model = load_model(
            self.setting / MODEL, template=template, device=self.device, quantize=self.quantize
        )
        config = lora_config(self.rank, self.alpha, self.target_modules)
        return add_lora(model, config, self.seed)
