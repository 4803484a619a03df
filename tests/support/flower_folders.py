"""Flower apps on disk, and their bundles. Import it with Flower already offline."""

import io
import json
import zipfile

from flwr.cli import build

PROJECT = """\
# Somebody else's app.
[project]
name    = "theirs"
version = "1.0.0"
dependencies = ["flwr"]

[tool.flwr.app]
publisher = 'them'

[tool.flwr.app.components]
serverapp = "their_app.server:app"  # the server
clientapp = "their_app.client:app"

[tool.flwr.app.config]
seed = 3  # the app's own
"""
WRAPPED = (
    PROJECT.replace("their_app.server:app", "fedsafe_flower.serverapp:app")
    + 'fedsafe = "auto"\nfedsafe-serverapp = "their_app.server:app"\n'
)
NEVER_RUN = "app = None\nraise SystemExit('the app was imported')\n"


def make_app(parent, project=PROJECT, files=None):
    code = {f"their_app/{name}.py": NEVER_RUN for name in ("__init__", "server", "client")}
    for name, text in {"pyproject.toml": project, **code, **(files or {})}.items():
        (parent / "app" / name).parent.mkdir(parents=True, exist_ok=True)
        (parent / "app" / name).write_bytes(text.encode())
    return parent / "app"


def snapshot(app):
    return {p.relative_to(app).as_posix(): p.read_bytes() for p in app.rglob("*") if p.is_file()}


def packed(app):
    newer = getattr(build, "build_fab_from_disk", None)
    return newer(app) if newer else build.build_fab(app)[0]


def bundled(app):
    return set(zipfile.ZipFile(io.BytesIO(packed(app))).namelist()) - {".info/CONTENT"}


def examples(count=12):
    records = ({"instruction": f"Name colour {i}.", "response": "In rhyme."} for i in range(count))
    return "".join(json.dumps(record) + "\n" for record in records)


def plain_client(parent):
    """The variables of a process in which importing torch or fedsafe-plugins fails."""
    (parent / "absent").mkdir(exist_ok=True)
    for name in ("torch", "fedsafe_flower", "fedsafe_hooks", "fedsafe_plugins"):
        (parent / f"absent/{name}.py").write_text(f"raise ModuleNotFoundError('No {name} here')")
    return {"PYTHONPATH": str(parent / "absent")}
