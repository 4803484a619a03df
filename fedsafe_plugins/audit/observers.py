"""Post-round plugins that pass the audit log's figures on."""

from collections import Counter
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import Field, ImportString, PrivateAttr

from fedsafe_hooks import ConfigError, Outcome, Plugin, Round, hookimpl
from fedsafe_plugins.audit.log import record
from fedsafe_plugins.audit.text import shortened


class Callback(Plugin):
    """Call a function with each round's record, as `rounds.jsonl` has it."""

    function: ImportString[Callable[[dict[str, Any]], object]] = Field(
        description="the function, or module:name"
    )

    @hookimpl
    def post_round(self, outcome: Outcome) -> None:
        self.function(record(outcome))


class TensorBoard(Plugin):
    """Write each round's counts and time, and each client's trust, as TensorBoard scalars."""

    log_dir: Path | None = Field(default=None, description="None: output_dir/tensorboard")
    clients: int = Field(default=100, ge=0, description="the most clients that get a curve")

    _writer: Any = PrivateAttr()
    _shown: set[str] = PrivateAttr(default_factory=set)

    def model_post_init(self, _: object) -> None:
        if not find_spec("tensorboard"):
            raise ConfigError("It needs TensorBoard: install the `tensorboard` extra.")

    @hookimpl
    def start_run(self, round: Round) -> None:
        from torch.utils.tensorboard import SummaryWriter

        folder = self.log_dir or (round.output_dir and round.output_dir / "tensorboard")
        if not folder:
            raise ConfigError("Set its log_dir, or the config's output_dir.")
        # A resumed run may repeat the round in which it was cut off.
        purge = round.number if round.number > 1 else None
        self._writer = SummaryWriter(str(folder), purge_step=purge)

    @hookimpl
    def post_round(self, outcome: Outcome) -> None:
        statuses = Counter(verdict.status for verdict in outcome.verdicts.values())
        figures = {
            "fedsafe/replies": len(outcome.verdicts),
            "fedsafe/flagged": len(outcome.flagged),
            "fedsafe/watched": statuses["watched"],
            "fedsafe/rejected": statuses["rejected"],
            "fedsafe/lost": statuses["lost"],
            "fedsafe/skipped": outcome.skip_reason is not None,
            "fedsafe/seconds": outcome.seconds,
        }
        for id_, verdict in outcome.verdicts.items():
            has_curve = id_ in self._shown or len(self._shown) < self.clients
            if has_curve and verdict.status in ("judged", "watched", "rejected"):
                self._shown.add(id_)
                figures[f"fedsafe trust/{shortened(id_)}"] = verdict.weight
        for tag, value in figures.items():
            self._writer.add_scalar(tag, value, outcome.number)
        self._writer.flush()
