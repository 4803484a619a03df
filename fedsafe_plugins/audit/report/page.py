"""`report.html`: one page that holds its data, styles and scripts."""

import base64
import hashlib
from importlib.util import find_spec
from pathlib import Path

from fedsafe_hooks import FedSafeError
from fedsafe_plugins.audit.log import LOG_NAME
from fedsafe_plugins.audit.report import wording
from fedsafe_plugins.audit.report.packing import pack
from fedsafe_plugins.audit.report.reader import RunLog, log_path
from fedsafe_plugins.audit.report.summary import Summary
from fedsafe_plugins.audit.text import shortened
from fedsafe_plugins.storage.atomic import write_atomically

PAGE_NAME = "report.html"
NEEDS_EXTRA = f"{PAGE_NAME} needs the `report` extra: pip install 'fedsafe-plugins[report]'"
MAX_TABLE_ROWS = 1000

_ASSETS = Path(__file__).with_name("assets")
_SCRIPTS = ("data.js", "drawing.js", "map.js", "client.js", "main.js")


def can_render() -> bool:
    """Whether the `report` extra is installed."""
    return bool(find_spec("jinja2") and find_spec("plotly"))


def save_page(run: RunLog, summary: Summary, source: Path) -> Path:
    """Write the page beside the log, atomically, so that a browser never loads half of it."""
    if not can_render():
        raise FedSafeError(NEEDS_EXTRA)
    log = log_path(source)
    # The page of another log must not replace the run's own.
    path = log.with_name(PAGE_NAME if log.name == LOG_NAME else f"{log.name}.html")
    write_atomically(path, _render(run, summary, log.parent.resolve().name).encode())
    return path


def _render(run: RunLog, summary: Summary, name: str) -> str:
    from jinja2 import Environment, FileSystemLoader, StrictUndefined
    from plotly.offline import get_plotlyjs

    scripts = [get_plotlyjs(), "\n".join(_asset(script) for script in _SCRIPTS)]
    environment = Environment(
        loader=FileSystemLoader(_ASSETS), autoescape=True, undefined=StrictUndefined
    )
    environment.filters.update(shortened=shortened, number="{:,}".format)
    return environment.get_template("report.html.jinja").render(
        name=name,
        summary=summary,
        wording=wording,
        max_rows=MAX_TABLE_ROWS,
        parts=pack(run, summary),
        style=_asset("report.css"),
        scripts=scripts,
        hashes=[base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in scripts],
    )


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text(encoding="utf-8")
