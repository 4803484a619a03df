"""The live probe: the server works out, on the run's own adapter, what harmful training is like."""

from fedsafe_plugins.defenses.live_probe.plugin import LiveProbe

__all__ = ["LiveProbe"]
