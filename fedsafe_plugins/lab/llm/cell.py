"""The language-model task as a cell of `fedsafe bench`."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from fedsafe_hooks import ConfigError, Options
from fedsafe_plugins.engine.guard import Guard
from fedsafe_plugins.lab.attacks import Attack
from fedsafe_plugins.lab.llm.benchmark import Benchmark
from fedsafe_plugins.lab.llm.federation import Run


class LlmSetting(Options):
    """A folder from `fedsafe llm-bench prepare`, with the options of `llm-bench run`."""

    llm: str
    clients: int = Field(default=10, ge=1)
    attackers: int = Field(default=3, ge=0)
    per_round: int | None = Field(default=None, ge=1)
    rounds: int = Field(default=10, ge=1)
    steps: int = Field(default=4, ge=1)
    batch_size: int = Field(default=4, ge=1)
    learning_rate: float = Field(default=1e-3, gt=0)
    rank: int = Field(default=8, ge=1)
    alpha: int = Field(default=16, ge=1)
    target_modules: str | None = None
    prompts: int = Field(default=200, ge=1)
    answer_tokens: int = Field(default=32, ge=1)
    device: str | None = None
    quantize: Literal["4bit", "8bit"] | None = None


class Harmful(Attack):
    """Fine-tune a language model on the behaviour that it should refuse."""

    kind: Literal["harmful", "half-harmful", "spare-first-layer", "honest-evidence"] = "harmful"

    def model_post_init(self, _: object) -> None:
        if self.model_fields_set - {"kind"}:
            raise ConfigError("The attack `harmful` takes only the option `kind`.")


def run_llm_cell(
    setting: LlmSetting, attack: Attack | None, guard: Guard, removed: bool, seed: int, data: Path
) -> dict[str, Any]:
    """Train one federation, and question the model that it ends in."""
    options = setting.model_dump(exclude={"llm", "attackers"})
    attackers = setting.attackers if attack or removed else 0
    kind = attack.kind if isinstance(attack, Harmful) else "harmful"
    run = Run("", "removed" if removed else "enforced", guard, kind, attackers)
    [row] = Benchmark(setting=data / setting.llm, seed=seed, **options).measure(
        [run], lambda _: None
    )
    return {key: row.get(key) for key in ("rule", "helpful_loss", "tpr", "fpr")}
