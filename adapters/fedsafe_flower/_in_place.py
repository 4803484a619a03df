"""A `GuardedStrategy` that lives inside the strategy which it guards."""

from collections.abc import Callable, Iterable
from functools import partial, update_wrapper
from typing import Any

from fedsafe_flower import _seams as seams
from fedsafe_flower._bundle import check_bundle
from fedsafe_flower._traits import CENTRAL_DP
from fedsafe_flower.strategy import OUTERMOST, GuardedStrategy
from fedsafe_plugins import Guard


class InPlace(GuardedStrategy):
    """Its methods shadow the strategy's own, on the instance.

    So a subclass keeps its `start`, attributes and setters, and its calls to `self.aggregate_train`
    are guarded. It also uses the private seams, to tell a simulation from a deployment.
    """

    def __init__(self, strategy: Any, guard: Guard) -> None:
        seams.try_server_seams()
        # Already here, since the app may message its nodes before it starts the strategy.
        if app := seams.called_by("ServerApp"):
            grid = app.get("grid")
            check_bundle(guard.config, grid, seams.is_simulation(grid), app.get("context"))
        super().__init__(strategy, guard)
        shadows = {name: partial(getattr(self, name)) for name in self.METHODS}
        if self.API == GuardedStrategy.API:
            shadows["start"] = partial(self._run, strategy.start)
        for name, shadow in shadows.items():
            setattr(strategy, name, update_wrapper(shadow, getattr(strategy, name)))
        strategy.fedsafe_guard = guard

    def _require_outermost(self) -> None:
        if not self.session.host.central_dp and seams.called_by(*CENTRAL_DP):
            self.session.work_around(partial(self.session.describe, problems=(OUTERMOST,)))

    def _connect(self, grid: Any, connected: Callable[[], Iterable[object]]) -> None:
        session, config = self.session, self.fedsafe_guard.config
        if self._grid is None:
            check_bundle(config, grid, seams.is_simulation(grid))
            session.describe(deployed=not seams.is_simulation(grid))
        needed = config.output_dir or config.drill or config.block or config.trust
        partitions = seams.simulated_nodes(grid, len(session.partitions)) if needed else []
        session.identify(map(str, connected()), partitions)
        self._grid = grid
