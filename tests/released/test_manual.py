"""Every name, program, config and command that the manual of release 0.1.0 shows still works."""

import inspect
import json
import pkgutil
import re
from pathlib import Path

import click
import pytest
import torch
import yaml
from click.testing import CliRunner
from torch import nn

import fedsafe_plugins
from fedsafe_plugins import Guard
from fedsafe_plugins.cli import main
from fedsafe_plugins.defenses.fedrace import class_representations
from fedsafe_plugins.defenses.safe_fedllm import LoraProbe
from fedsafe_plugins.lab.grid import read_grids
from fedsafe_plugins.testing import check_defense
from released import FOLDER, written_by_release

SHOWN = FOLDER / "0.1.0/manual/shown.json"

# With the arguments that the manual passes, in their order.
NAMES = {
    "fedsafe_plugins:Guard.from_config": "config",
    "fedsafe_plugins:Guard.run_round": "self global_state replies",
    "fedsafe_plugins:Guard.initial_state": "self global_state",
    "fedsafe_plugins:Guard.instructions": "self global_state",
    "fedsafe_plugins:Guard.attach": "self host",
    "fedsafe_plugins:Guard.commit": "self state server",
    "fedsafe_plugins:Guard.resume_point": "self",
    "fedsafe_plugins:Guard.finish": "self",
    "fedsafe_plugins:Guard.save": "self path",
    "fedsafe_plugins:Guard.load": "self path",
    "fedsafe_plugins:ClientUpdate": "client_id state num_examples evidence",
    "fedsafe_plugins:Score": "weight reason value threshold",
    "fedsafe_plugins:Needs": "clients",
    "fedsafe_plugins:Host": "commits",
    "fedsafe_plugins:SkipRound": "reason",
    "fedsafe_plugins:Changes.per_coordinate": "self rule",
    "fedsafe_plugins:Changes.weighted_sum": "self weights",
    "fedsafe_plugins:Changes.tensor": "self key",
    "fedsafe_plugins:Changes.only": "self keys",
    "fedsafe_plugins:Changes.scaled": "self factors",
    "fedsafe_plugins:Changes.mixed": "self matrix",
    "fedsafe_plugins.audit.report:write_page": "folder",
    "fedsafe_plugins.audit.report:terminal_summary": "folder",
    "fedsafe_plugins.testing:check_defense": "defense clients",
    "fedsafe_plugins.testing:parametrize_with_checks": "defenses clients",
    "fedsafe_plugins.testing:Clients": "model batches loss",
    "fedsafe_plugins.defenses.fedrace:HStatNet": "extractor classes features",
    "fedsafe_plugins.defenses.fedrace:class_representations": "model batches",
    "fedsafe_plugins.defenses.fedrace:train_two_step": "model batches",
    "fedsafe_plugins.defenses.fedrace:fit_task_net": "model batches",
    "fedsafe_plugins.defenses.safe_fedllm:LoraProbe.fit": "initial_state changes labels",
    "fedsafe_plugins.defenses.safe_fedllm:LoraProbe.install": "self state",
    "fedsafe_plugins.defenses.safe_fedllm:record_loop": "instructions model batches loss",
    "fedsafe_plugins.defenses.safe_fedllm.callback:EvidenceCallback": "instructions",
    "fedsafe_fedml:install": "config",
    "fedsafe_openfedllm:install": "config",
}
# The guide to plugins says to follow the built-in rules, and these are what those import.
FOLLOWED = {
    "fedsafe_hooks": "Changes Memory Needs Plugin Round Score Scores Training Values hookimpl",
    "fedsafe_plugins.kernels": "median middle_mean",
    "fedsafe_plugins.defenses.common": "keep_lowest clip_factors",
}


def commands(group, path=()):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        options = [option for each in command.params for option in each.opts if option[0] == "-"]
        yield " ".join([*path, name]), options
        if isinstance(command, click.Group):
            yield from commands(command, (*path, name))


def defense_options():
    entries = json.loads(CliRunner().invoke(main, ["plugins", "--json"]).output)
    return {entry["name"]: [option["name"] for option in entry["options"]] for entry in entries}


def write(folder):
    root = Path(fedsafe_plugins.__file__).parents[1]
    manual = "".join(page.read_text() for page in sorted(root.glob("docs/*.md")))

    def blocks(opening):
        return re.findall(f"{opening}\n(.*?)```", manual, re.DOTALL)

    shown = {
        "programs": blocks("<!-- run -->\n```python"),
        "plugin": blocks("<!-- example -->\n```python")[0],
        "configs": blocks("```yaml"),
        "commands": dict(commands(main)),
        "defenses": defense_options(),
    }
    (folder / SHOWN.name).write_text(json.dumps(shown, indent=1) + "\n")


def shown(part):
    return json.loads(SHOWN.read_text())[part] if SHOWN.exists() else []


def test_commands_and_defenses_keep_their_options(tmp_path):
    written_by_release("manual", tmp_path, write)
    for part, now in (("commands", dict(commands(main))), ("defenses", defense_options())):
        for name, options in shown(part).items():
            assert set(options) <= set(now[name]), name


@pytest.mark.parametrize("name", NAMES)
def test_a_name_takes_the_arguments_that_were_shown(name):
    parameters, wanted = inspect.signature(pkgutil.resolve_name(name)).parameters, NAMES[name]
    assert [each for each in parameters if each in wanted.split()] == wanted.split()


@pytest.mark.parametrize("module", FOLLOWED)
def test_what_the_model_plugins_import_is_there(module):
    assert set(FOLLOWED[module].split()) <= set(dir(pkgutil.resolve_name(module)))


@pytest.mark.parametrize("code", shown("programs"), ids=lambda code: "program")
def test_a_program_runs(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code, {})


def test_the_guides_plugin_conforms():
    exec(shown("plugin"), names := {})
    check_defense(names["NormFence"](ratio=2))


def test_a_plugin_that_follows_the_built_in_rules_conforms():
    from fedsafe_hooks import Needs, Plugin, hookimpl
    from fedsafe_plugins.defenses.common import keep_lowest
    from fedsafe_plugins.kernels import median

    class Follower(Plugin):
        @property
        def needs(self):
            return Needs(clients=3, gram=True, per_coordinate=median)

        @hookimpl
        def score_clients(self, changes):
            return keep_lowest(changes.ids, changes.squared_distances.sum(1), 3, "closeness")

        @hookimpl
        def aggregate(self, changes):
            return changes.per_coordinate(median)

    check_defense(Follower())


@pytest.mark.parametrize("code", shown("configs"), ids=lambda code: "config")
def test_a_config_loads(code, tmp_path):
    states = [{f"q.lora_{x}.weight": torch.randn(2, 2) for x in "AB"} for _ in range(3)]
    LoraProbe.fit(states[0], states[1:], [0, 1]).save(tmp_path / "probe.safetensors")
    rows = (f'{{"instruction": "{i}", "response": "no"}}\n' for i in range(8))
    (tmp_path / "keep-out.jsonl").write_text("".join(rows))
    content, path = yaml.safe_load(code), tmp_path / "guard.yaml"
    path.write_text(yaml.dump(content.get("fedsafe_args", {}).get("fedsafe", content)))
    assert read_grids(path) if "tasks" in content else Guard.from_config(path).defenses


def test_class_representations_come_from_pairs_or_dicts():
    model, inputs, labels = nn.Linear(2, 2), torch.eye(2), torch.arange(2)
    for batch in ((inputs, labels), {"x": inputs, "labels": labels}):
        evidence = class_representations(model, [batch])
        assert torch.equal(evidence["fedrace.representations"], inputs)
        assert evidence["fedrace.counts"].tolist() == [1, 1]
