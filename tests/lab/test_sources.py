from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoConfig, AutoModel

from fedsafe_plugins import ConfigError
from fedsafe_plugins.lab import encoders
from fedsafe_plugins.lab.sources import read_source
from fedsafe_plugins.lab.tasks import Data, load_task


def write_images(folder):
    for label, shade in (("cat", 0), ("dog", 255)):
        (folder / label).mkdir(parents=True)
        for i in range(5):
            Image.new("L", (12 + i, 10), shade).save(folder / label / f"{i}.png")


def test_a_folder_of_class_folders_is_split_and_scaled(tmp_path):
    write_images(tmp_path / "pets")
    task = load_task(Data(data="pets"), tmp_path)
    assert task.train[0].shape == (8, 3, 10, 10)
    assert task.test[0].flatten(1).mean(dim=1).tolist() == [-1, 1]
    assert task.test[1].tolist() == [0, 1]


def test_features_are_reused_until_the_encoder_or_the_images_change(tmp_path, monkeypatch):
    for part in ("train", "test"):
        write_images(tmp_path / "pets" / part)
    model = tmp_path / "encoder"
    config = AutoConfig.for_model("resnet", embedding_size=4, hidden_sizes=[6], depths=[1])
    AutoModel.from_config(config).save_pretrained(model)
    (model / "preprocessor_config.json").write_text(
        '{"image_processor_type": "ConvNextImageProcessor"}'
    )
    data = Data(data="pets", encoder=str(model), image_size=16)
    monkeypatch.setattr(encoders, "_encode", encode := Mock(wraps=encoders._encode))

    def load():
        encode.reset_mock()
        return load_task.__wrapped__(data, tmp_path, tmp_path / "cache")

    first = load()
    assert first.train[0].shape == (10, 6)
    assert (load().fingerprint, encode.call_count) == (first.fingerprint, 0)

    AutoModel.from_config(config).save_pretrained(model)
    second = load()
    assert not second.train[0].equal(first.train[0])
    assert second.fingerprint != first.fingerprint

    Image.new("L", (12, 10), 99).save(tmp_path / "pets/test/cat/0.png")
    assert not load().test[0].equal(second.test[0])
    assert encode.call_count == 1


def test_an_encoder_from_the_hub_is_known_by_its_revision(monkeypatch):
    def at(revision):
        found = f"hub/snapshots/{revision}/config.json"
        monkeypatch.setattr("transformers.utils.cached_file", lambda *_: found)
        return encoders.Encoder("some/encoder", 16, None).fingerprint

    assert at("a1") == at("a1") != at("b2")


def test_a_csv_of_text_needs_an_encoder(tmp_path):
    rows = "".join(f"name the colour {i},{'ab'[i % 2]}\r\n" for i in range(10))
    (tmp_path / "texts.csv").write_text(f"\ufeffText,Label\r\n{rows}\r\n", encoding="utf-8")
    with pytest.raises(ConfigError, match="encoder"):
        load_task(Data(data="texts.csv"), tmp_path)
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 5}
    AutoModel.from_config(AutoConfig.for_model("bert", **sizes)).save_pretrained(
        tmp_path / "encoder"
    )
    (tmp_path / "encoder/vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n")
    task = load_task(Data(data="texts.csv", encoder=str(tmp_path / "encoder")), tmp_path)
    assert (len(task.train[0]), task.classes) == (8, 2)


def test_features_come_from_an_npz_file_and_classes_can_be_cut(tmp_path):
    x, y = np.eye(6), np.array([7, 8, 9] * 2)
    np.savez(tmp_path / "f.npz", train_x=x, train_y=y, test_x=x, test_y=y)
    assert load_task(Data(data="f.npz", classes=2), tmp_path).train[1].tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("name", ["missing.npz", "empty", "columns.csv"])
def test_unreadable_data_names_the_forms_that_work(tmp_path, name):
    (tmp_path / "empty").mkdir()
    (tmp_path / "columns.csv").write_text("a,b\n1,2\n")
    with pytest.raises(ConfigError, match=name):
        load_task(Data(data=name), tmp_path)


def test_a_data_set_is_read_through_the_datasets_library(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    for part in ("train", "test"):
        write_images(tmp_path / "pets" / part)
    task = load_task(Data(data=f"hub:{tmp_path / 'pets'}"), tmp_path)
    assert (len(task.train[0]), len(task.test[0]), task.classes) == (10, 10, 2)


def test_a_spreadsheets_csv_reads_like_a_clean_one(tmp_path):
    (tmp_path / "clean.csv").write_text("text,label\na,x\nb,y\nc,x\n")
    (tmp_path / "saved.csv").write_text("Export\n\nText; Label\na; x\n  \nb;y \nc;x\n")
    assert str(read_source("saved.csv", tmp_path, 8)) == str(read_source("clean.csv", tmp_path, 8))


IMAGES = np.random.default_rng(0).integers(256, size=(6, 5, 5, 1), dtype=np.uint8)
LABELS = np.arange(6) % 3


def load_arrays(folder, x=IMAGES, y=LABELS, **options):
    np.savez(folder / "f.npz", train_x=x, train_y=y, test_x=x, test_y=y)
    return load_task.__wrapped__(Data(data="f.npz", **options), folder)


@pytest.mark.parametrize(
    "saved",
    [
        {"x": IMAGES[..., 0]},
        {"x": IMAGES / 255},
        {"x": IMAGES.astype(float)},
        {"x": IMAGES.transpose(0, 3, 1, 2)},
        {"x": IMAGES / 127.5 - 1},
        {"y": LABELS[:, None]},
        {"y": np.eye(3)[LABELS]},
    ],
)
def test_arrays_as_people_save_them_read_like_clean_ones(tmp_path, saved):
    torch.testing.assert_close(load_arrays(tmp_path, **saved).train, load_arrays(tmp_path).train)


def test_word_ids_stay_ids(tmp_path):
    inputs, _ = load_arrays(tmp_path, np.arange(24).reshape(6, 4), tokens=3).train
    assert (inputs.dtype, inputs[1].tolist()) == (torch.int64, [4, 5, 6])


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"x": np.full((6, 2), np.nan)}, "train_x is empty, or has NaN"),
        ({"y": LABELS[:5]}, "train_x has 6 examples"),
        ({"y": np.ones((6, 2))}, "one label for each example"),
        ({"y": LABELS / 3}, "regression: true"),
        ({"x": np.arange(6)}, "one row of the same shape"),
    ],
)
def test_arrays_that_cant_be_right_are_refused(tmp_path, saved, message):
    with pytest.raises(ConfigError, match=message):
        load_arrays(tmp_path, **saved)
