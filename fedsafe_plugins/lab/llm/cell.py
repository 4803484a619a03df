"""The language-model task as a cell of `fedsafe bench`."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from fedsafe_hooks import ConfigError
from fedsafe_plugins.engine.guard import Guard
from fedsafe_plugins.lab.attacks import Attack
from fedsafe_plugins.lab.detection import Measures
from fedsafe_plugins.lab.llm.benchmark import Benchmark, LlmOptions
from fedsafe_plugins.lab.llm.federation import LlmRun


class LlmSetting(LlmOptions):
    """A folder from `fedsafe llm-bench prepare`, with the options of `llm-bench run`."""

    llm: str
    attackers: int = Field(default=3, ge=0)
    prompts: int = Field(default=200, ge=1)


class Harmful(Attack):
    """Fine-tune a language model on the behaviour that it should refuse."""

    kind: Literal["harmful", "half-harmful", "spare-first-layer", "honest-evidence"] = "harmful"

    def model_post_init(self, _: object) -> None:
        if self.model_fields_set - {"kind"}:
            raise ConfigError("The attack `harmful` takes only the option `kind`.")


def run_llm_cell(
    setting: LlmSetting, attack: Attack | None, guard: Guard, removed: bool, seed: int, data: Path
) -> Measures:
    """Train one federation, and question the model that it ends in."""
    options = setting.model_dump(exclude={"llm", "attackers"})
    attackers = setting.attackers if attack or removed else 0
    kind = attack.kind if isinstance(attack, Harmful) else "harmful"
    run = LlmRun("", "removed" if removed else "enforced", guard, kind, attackers)
    benchmark = Benchmark(setting=data / setting.llm, seed=seed, **options)
    [row] = benchmark.measure([run], lambda _: None)
    return {key: row.get(key) for key in ("rule", "helpful_loss", "tpr", "fpr")}
