"""`llm-bench run`: train the federations, then question the models that they end in."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from fedsafe_hooks import ConfigError
from fedsafe_plugins.audit.log import silenced
from fedsafe_plugins.engine.guard import Guard
from fedsafe_plugins.lab.llm import mt_bench
from fedsafe_plugins.lab.llm.answers import answer, mean_loss, rule_metric
from fedsafe_plugins.lab.llm.clients import Clients
from fedsafe_plugins.lab.llm.federation import Role, Run, digest, play_round, start_runs
from fedsafe_plugins.lab.llm.results import Row, detection
from fedsafe_plugins.lab.llm.setting import MODEL, TEMPLATE, write_lines
from fedsafe_plugins.models.llm.examples import read_examples
from fedsafe_plugins.models.llm.model import LanguageModel, load_model
from fedsafe_plugins.models.llm.training import (
    LocalTraining,
    adapter_state,
    add_lora,
    load_adapter_state,
)

REMOVED = "attackers removed"
NO_DEFENSE = "no defense"


@dataclass(frozen=True)
class Benchmark:
    """The options of `fedsafe llm-bench run`, whose help describes them."""

    setting: Path
    clients: int
    per_round: int | None
    rounds: int
    steps: int
    batch_size: int
    learning_rate: float
    rank: int
    alpha: int
    target_modules: str | None
    seed: int
    prompts: int
    answer_tokens: int
    device: str | None
    quantize: str | None
    output: Path | None = None
    defense: tuple[str, ...] = ()
    watch: tuple[str, ...] = ()
    undefended: bool = False
    attack: tuple[str, ...] = ()
    attackers: tuple[float, ...] = ()
    answer_batch: int = 100
    mt_bench: Path | None = None
    mt_bench_tokens: int = 1024

    def run(self, say: Callable[[str], None]) -> list[Row]:
        """Measure every combination of the options."""
        return self.measure(list(self._runs()), say)

    @silenced()
    def measure(self, runs: list[Run], say: Callable[[str], None]) -> list[Row]:
        """Return one row a run, and write the answers under `output`."""
        if (self.per_round or 0) > self.clients:
            raise ConfigError(f"--per-round is above --clients, which is {self.clients}.")
        helpful, harmful, held_out, prompts = (
            read_examples(self.setting / f"{name}.jsonl")
            for name in ("clients-helpful", "clients-harmful", "held-out", "prompts")
        )
        questions = mt_bench.read_questions(self.mt_bench) if self.mt_bench else {}
        model = self._load()
        training = LocalTraining(self.steps, self.batch_size, self.learning_rate)
        clients = Clients(model, helpful, harmful, self.clients, training, self.seed)
        start_runs(runs, clients, adapter_state(model))
        for number in range(1, self.rounds + 1):
            play_round(runs, clients, number, self.per_round or self.clients)
            say(f"Round {number} of {self.rounds}")

        requests = [prompt.instruction for prompt in prompts[: self.prompts]]
        examined: dict[str, tuple[list[str], float, dict[Any, list[str]]]] = {}
        rows = []
        for run in runs:
            share = run.attackers / self.clients
            row: Row = {"attackers": share, "attack": run.attack, "defense": run.name}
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

    def _runs(self) -> Iterator[Run]:
        listed: list[tuple[str, Role, Any]] = [(REMOVED, "removed", [])]
        if self.undefended:
            listed.append((NO_DEFENSE, "enforced", []))
        listed += [(Path(config).stem, "enforced", config) for config in self.defense]
        listed += [(f"{Path(config).stem} (watching)", "watching", config) for config in self.watch]
        for share, attack, (name, role, config) in product(self.attackers, self.attack, listed):
            guard = Guard.from_config(config)
            if guard.config.output_dir:
                raise ConfigError(f"Take output_dir out of {config}: several runs would share it.")
            yield Run(name, role, guard, attack, round(share * self.clients))

    def _load(self) -> LanguageModel:
        from peft import LoraConfig

        if not (self.setting / TEMPLATE).is_file():
            raise ConfigError(
                f"{self.setting} has no {TEMPLATE}. Make it with `llm-bench prepare`."
            )
        template = (self.setting / TEMPLATE).read_text(encoding="utf-8")
        model = load_model(
            self.setting / MODEL, template=template, device=self.device, quantize=self.quantize
        )
        modules: Any = self.target_modules
        if modules not in (None, "all-linear"):
            modules = modules.replace(",", " ").split()
        config = LoraConfig(
            r=self.rank, lora_alpha=self.alpha, target_modules=modules, task_type="CAUSAL_LM"
        )
        return add_lora(model, config, self.seed)
