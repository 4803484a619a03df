"""The manual's snippets run, its configs load, and its links and tables match the code."""

import re
from importlib.metadata import entry_points
from pathlib import Path

import pytest
import yaml

from fedsafe_plugins import Guard
from fedsafe_plugins.config.model import Config
from fedsafe_plugins.lab.grid import read_grids
from fedsafe_plugins.lab.networks import NETWORKS
from fedsafe_plugins.lab.setting import Scanner, Setting, Site
from fedsafe_plugins.lab.suite.definition import read_suite
from fedsafe_plugins.loading.entry_points import installed_names

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("examples/*/README.md")]


def blocks(opening):
    found = [(page, re.findall(f"{opening}\n(.*?)```", text(page), re.DOTALL)) for page in PAGES]
    return [pytest.param(code, id=page.stem) for page, codes in found for code in codes]


def text(page):
    return (ROOT / page).read_text(encoding="utf-8")


@pytest.mark.parametrize("code", blocks("<!-- run -->\n```python"))
def test_a_snippet_runs(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code, {})


@pytest.mark.parametrize("code", blocks("```yaml"))
def test_a_config_loads(code, tmp_path):
    if "safe-fedllm" in code:
        import torch

        from fedsafe_plugins.defenses.safe_fedllm import LoraProbe

        states = [{f"q.lora_{x}.weight": torch.randn(2, 2) for x in "AB"} for _ in range(3)]
        LoraProbe.fit(states[0], states[1:], [0, 1]).save(tmp_path / "probe.safetensors")
    rows = (f'{{"instruction": "{i}", "response": "no"}}\n' for i in range(8))
    (tmp_path / "keep-out.jsonl").write_text("".join(rows))
    code = code.replace("my_attack:Patient", "backdoor")
    content = yaml.safe_load(re.sub(r"my_app\.task:\w+", "torch.nn:Identity", code))
    path = tmp_path / "guard.yaml"
    path.write_text(yaml.dump(content.get("fedsafe_args", {}).get("fedsafe", content)))
    if "families" in content:
        assert read_suite(path).cases()
    else:
        assert read_grids(path) if "tasks" in content else Guard.from_config(path).defenses


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text(page)):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", text(path), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_setting_is_documented_with_its_default():
    table = dict(
        re.findall(r"^\| `(\w+)` \| (\S+) \|", text("docs/configuration.md"), re.MULTILINE)
    )
    assert table.keys() == Config.model_fields.keys() - {"source"}
    for name in table.keys() - {"defenses"}:
        default = Config.model_fields[name].get_default(call_default_factory=True)
        stated = yaml.safe_load(table[name].strip("`")) if "`" in table[name] else None
        assert stated == default or (stated is None and not default), name


def test_every_defense_task_option_and_page_is_listed():
    assert [name for name in installed_names() if f"`{name}`" not in text("docs/defenses.md")] == []
    options = [*Setting.model_fields, *Site.model_fields, *Scanner.model_fields, *NETWORKS]
    for attack in entry_points(group="fedsafe.attacks"):
        options += [attack.name, *attack.load().model_fields] if attack.name != "harmful" else []
    assert [name for name in options if f"`{name}`" not in text("docs/lab.md")] == []
    assert [
        p.name for p in ROOT.glob("docs/*.md") if f"docs/{p.name}" not in text("README.md")
    ] == []
