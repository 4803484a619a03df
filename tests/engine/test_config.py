import math

import pytest

from fedsafe_plugins import ConfigError, Guard
from fedsafe_plugins.defenses.baselines.trimmed_mean import TrimmedMean

FILES = {
    "a.yaml": "defenses:\n  - krum\n  - {name: trimmed-mean, trim: 0.3}\noutput_dir: out\n",
    "b.YML": "\ufeffDefenses:\r\n- Krum\r\n- {name: trimmed_mean, Trim: 3e-1}\r\noutput-dir: out",
    "c.toml": 'defenses = ["krum", {name = "trimmed-mean", trim = 0.3}]\noutput_dir = "out"\n',
    "d.json": '{"defenses": ["krum", {"name": "trimmed-mean", "trim": 0.3}], "output_dir": "out"}',
}


@pytest.mark.parametrize("name", FILES)
def test_every_file_format_reads_alike(tmp_path, name):
    (tmp_path / name).write_text(FILES[name], encoding="utf-8")
    guard = Guard.from_config(str(tmp_path / name))
    assert list(guard.defenses) == ["krum", "trimmed-mean"]
    assert guard.defenses["trimmed-mean"].trim == 0.3
    assert guard.config.output_dir == tmp_path / "out"


@pytest.mark.parametrize(
    "config",
    [
        "krum, trimmed-mean",
        ["krum", "trimmed-mean"],
        ("krum", TrimmedMean()),
        {"defenses": "krum,trimmed-mean", "mode": "Enforce", "resume": False, "seed": 0},
    ],
)
def test_every_form_in_code_reads_alike(config):
    assert list(Guard.from_config(config).defenses) == ["krum", "trimmed-mean"]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("medain", "Did you mean 'median'"),
        ({"defences": ["median"]}, "Did you mean 'defenses'"),
        (
            [{"name": "krum", "malicous": 1}],
            "krum: Unknown option 'malicous'. Did you mean 'malicious'",
        ),
        ([{"name": "trimmed-mean", "trim": 0.5}], "trim = 0.5"),
        ([{"name": "trimmed-mean", "trim": -0.1}], "trim = -0.1"),
        ([{"name": "trimmed-mean", "trim": math.nan}], "trim = nan"),
        ({"defenses": [], "mode": "watch", "seed": "x"}, "'enforce' or 'monitor'.*seed"),
        ([{"trimmed-mean": {"trim": 0.2}}], "name: trimmed-mean"),
        ([TrimmedMean], "instance"),
        ("median,median", "twice"),
        ("", "Unknown defense"),
        ({"defenses": None}, "None is not a defense"),
        ("missing.yaml", "missing.yaml: Can't read"),
    ],
)
def test_a_wrong_config_names_its_cause(config, message):
    with pytest.raises(ConfigError, match=message):
        Guard.from_config(config)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", b"# nothing\n", "empty"),
        ("a.toml", b"", "empty"),
        ("a.json", b"\n", "empty"),
        ("a.yaml", b"defenses: [median", "line 1"),
        ("a.yaml", b"defenses: [median]\ndefenses: []", "twice"),
        ("a.json", b'{"defenses": ["median"], "defenses": []}', "twice"),
        ("a.yaml", b"!!python/object/apply:print [1]", "doesn't parse"),
        ("a.yaml", "defenses: []".encode("utf-16"), "UTF-8"),
        pytest.param("a.json", b"[" * 100_000, "doesn't parse", id="deep"),
        pytest.param("a.yaml", b" " * 2_000_000, "at most", id="huge"),
        ("a.txt", b"median", "must end in"),
    ],
)
def test_a_wrong_file_names_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        Guard.from_config(tmp_path / name)


@pytest.mark.parametrize("config", [None, {}, {"mode": "monitor"}])
def test_naming_no_defense_means_auto(config):
    assert list(Guard.from_config(config).defenses) == ["auto"]


def test_paths_of_an_embedded_config_start_from_its_file(tmp_path):
    (tmp_path / "guard.yaml").write_text("output_dir: out")
    for config in ("guard.yaml", {"output_dir": "out"}):
        assert Guard.from_config(config, folder=tmp_path).config.output_dir == tmp_path / "out"
