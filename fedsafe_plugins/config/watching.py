"""Following the config's file, so that the operator can step in during a run."""

from contextlib import suppress

from fedsafe_hooks import ConfigError
from fedsafe_plugins.audit.log import logger
from fedsafe_plugins.config.model import Config, Overrides
from fedsafe_plugins.config.reading import read_overrides


class WatchedConfig:
    """The file that a config came from, if it came from one."""

    def __init__(self, config: Config) -> None:
        self._path = config.source
        self._modified = self._path and self._path.stat().st_mtime_ns
        self._fixed = read_overrides(self._path)[1] if self._path else {}

    def read_if_changed(self) -> Overrides | None:
        """The lists and names, if the file has changed and still parses."""
        with suppress(OSError):  # an editor may be replacing it just now
            if self._path and (modified := self._path.stat().st_mtime_ns) != self._modified:
                try:
                    overrides, rest = read_overrides(self._path)
                except ConfigError as error:
                    logger.error("fedsafe: keeping the earlier lists. %s: %s", self._path, error)
                    return None
                self._modified = modified
                logger.info("fedsafe: read block, trust and names again from %s", self._path)
                if edited := [x for x in self._fixed | rest if self._fixed.get(x) != rest.get(x)]:
                    logger.error(
                        "fedsafe: the change to %s needs a restart. Until then the run goes on "
                        "with the settings that it began with.",
                        " and ".join(sorted(edited)),
                    )
                return overrides
        return None
