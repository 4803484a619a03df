"""A `GuardedStrategy` that lives inside the strategy which it guards."""

from collections.abc import Callable, Iterable
from functools import partial, update_wrapper
from typing import Any

from fedsafe_flower import _seams as seams
from fedsafe_flower._bundle import check_bundle
from fedsafe_flower._traits import CENTRAL_DP
from fedsafe_flower.strategy import OUTERMOST, GuardedStrategy
from fedsafe_plugins import ConfigError, Guard, State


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
        self._earlier_ids: dict[str, str] = {}

    def _prepare(self, state: State) -> None:
        if not self.session.host.central_dp and seams.called_by(*CENTRAL_DP):
            self.session.work_around(partial(self.session.describe, problems=(OUTERMOST,)))
        if not self._begun:
            self._begin(state)

    def _connect(self, grid: Any, connected: Callable[[], Iterable[object]]) -> None:
        saved = self._traits.nodes
        config = self.fedsafe_guard.config
        nodes = seams.simulated_nodes(grid, len(saved)) if config.output_dir else []
        if self._grid is None:
            simulated = seams.is_simulation(grid)
            check_bundle(config, grid, simulated)
            self.session.describe(deployed=not simulated)
            if nodes and saved and len(nodes) != len(saved):
                raise ConfigError(
                    f"The saved run simulated {len(saved)} nodes, and this one has {len(nodes)}, "
                    "so history would attach to the wrong data. Simulate as many, or start afresh."
                )
            # A simulation draws new node ids each time, and keeps its history by partition.
            self._earlier_ids = dict(zip(nodes, saved, strict=False))
            self.session.identify(self._earlier_ids, map(str, connected()))
        self._traits.nodes = [self._earlier_ids.get(id_, id_) for id_ in nodes]
        self._grid = grid
