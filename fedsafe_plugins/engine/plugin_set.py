"""A run's plugins together: checked against the toolkit, and started before the first round."""

from dataclasses import replace

from fedsafe_hooks import ConfigError, FedSafeError, Host, Round, Server
from fedsafe_plugins.audit.log import logger
from fedsafe_plugins.config.model import Config
from fedsafe_plugins.engine.history import History
from fedsafe_plugins.engine.plugins import BoundPlugin
from fedsafe_plugins.engine.results import checked_blind_spots


class PluginSet:
    """Where enforcing refuses a setup, monitor mode warns, and goes without what can't work."""

    def __init__(self, config: Config) -> None:
        self.listed = _bind(config)
        self.host = Host()
        self.server: Server | None = None
        """What the plugins were started with. None until they have been."""
        self.blind_spots: tuple[str, ...] = ()
        self._config = config
        self._unusable: dict[BoundPlugin, str] = {}

    def attach(self, host: Host) -> None:
        """Raise once, with every need that the toolkit can't meet."""
        unmet = {each: "\n".join(each.unmet_needs(host, self._config)) for each in self.listed}
        problems = [*host.problems, *filter(None, unmet.values())]
        if problems and self._config.enforcing:
            raise ConfigError("\n".join(problems))
        for problem in problems:
            if problem not in (*self.host.problems, *self._unusable.values()):
                logger.warning("fedsafe: monitor mode can't judge this. %s", problem)
        self._unusable |= {plugin: problem for plugin, problem in unmet.items() if problem}
        self.host = host

    def views(self, round: Round, history: History) -> dict[BoundPlugin, Round]:
        """The round as each plugin sees it. The first call starts them."""
        host = replace(self.host, model=round.server.model) if self.server is None else None
        views, blind_spots = {}, []
        for plugin in self.listed:
            if plugin in self._unusable or (plugin.observes and not self.host.is_main_process):
                continue
            views[plugin] = view = plugin.view(round)
            try:
                if host:
                    memory = history.memories[plugin.name]
                    answer = plugin.call("start_run", round=view, host=host, memory=memory)
                    blind_spots += checked_blind_spots(plugin.name, answer)
            except FedSafeError as error:
                if self._config.enforcing:
                    raise
                logger.warning("fedsafe: monitor mode can't judge this. %s", error)
                self._unusable[plugin] = str(error)
                del views[plugin]
        if host:
            off = [
                f"{x.name} is not running. {why}" for x, why in self._unusable.items() if x.judges
            ]
            self.blind_spots = tuple(dict.fromkeys(" ".join(x.split()) for x in off + blind_spots))
        self.server = round.server
        return views


def _bind(config: Config) -> list[BoundPlugin]:
    """A config's plugins in the order in which they run, refusing one listed in the wrong place."""
    defenses = [BoundPlugin(*pair) for pair in config.defenses.items()]
    observers = [BoundPlugin(*pair, observes=True) for pair in config.observers.items()]
    if len(rules := [plugin.name for plugin in defenses if "aggregate" in plugin.hooks]) > 1:
        raise ConfigError(f"{' and '.join(rules)} each aggregate the round. List one of them.")
    for plugin in observers:
        if plugin.name in config.defenses or plugin.hooks.keys() - {"start_run", "post_round"}:
            raise ConfigError(f"{plugin.name} does more than observe. List it under defenses only.")
    for plugin in defenses:
        if "tamper" in plugin.hooks:
            raise ConfigError(f"{plugin.name} stages attacks, which only the config's drill may.")
    return [*defenses, *observers, *([BoundPlugin("drill", config.drill)] if config.drill else [])]
