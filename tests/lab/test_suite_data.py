"""Building the suite's data from tiny made-up sources, which a loopback server offers."""

import gzip
import hashlib
import io
import json
import re
import struct
import tarfile
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import torch

from fedsafe_hooks import ConfigError
from fedsafe_plugins.lab.suite import data
from fedsafe_plugins.lab.suite.data import FILES, build_data
from fedsafe_plugins.lab.suite.downloads import SOURCES

BANKING = b'text,category\r\n"Top up, please\nnow",top_up\r\nCard?,card\r\nMy money,Refund\r\n'
CLINC = {
    "train": [['say "hi", café', "translate"]],
    "val": [["wake me", "alarm"]],
    "test": [["in french", "translate"]],
    "oos_train": [["out of scope", "oos"]],
    "oos_val": [["out of scope", "oos"]],
    "oos_test": [["out of scope", "oos"]],
}
IMAGES = (np.arange(3 * 28 * 28) % 251).astype(np.uint8).reshape(3, 28, 28)
ZIPPED = "train-images-idx3-ubyte.gz"


def idx(array):
    header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
    return gzip.compress(header + array.astype(np.uint8).tobytes())


def cifar_archive():
    """The two classes alternate. Red is the image's number, green the row and blue the column."""
    rows, columns = np.indices((32, 32), np.uint8)
    records = [
        bytes([19, 1 - i % 2] + [i] * 1024) + rows.tobytes() + columns.tobytes() for i in range(64)
    ]
    files = {
        "train.bin": b"".join(records),
        "test.bin": b"".join(records[:24]),
        "fine_label_names.txt": b"apple\naquarium_fish\n",
    }
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        folder = tarfile.TarInfo("cifar-100-binary")
        folder.type = tarfile.DIRTYPE
        archive.addfile(folder)
        for name, file in files.items():
            member = tarfile.TarInfo(f"cifar-100-binary/{name}")
            member.size = len(file)
            archive.addfile(member, io.BytesIO(file))
    return content.getvalue()


def table(rows):
    return "\n".join(",".join(map(str, row)) for row in rows).encode()


def made_up_sources():
    numbers = np.random.default_rng(0).uniform(1, 2, (30, 9))
    header = (
        "longitude,latitude,housing_median_age,total_rooms,total_bedrooms,population,households,"
        "median_income,median_house_value,ocean_proximity"
    )
    districts = [[*row, "NEAR BAY"] for row in numbers]
    no_bedrooms = [1, 1, 1, 1, "", 1, 1, 1, 1, "INLAND"]
    return {
        ZIPPED: idx(IMAGES),
        "train-labels-idx1-ubyte.gz": idx(np.array([9, 0, 3])),
        "t10k-images-idx3-ubyte.gz": idx(IMAGES[1:]),
        "t10k-labels-idx1-ubyte.gz": idx(np.array([0, 3])),
        "banking77-train.csv": BANKING,
        "banking77-test.csv": b"text,category\r\nLost it,card\r\n",
        "clinc150.json": json.dumps(CLINC).encode(),
        "mammography.csv": table(
            [i, *row[:5], "'1'" if i >= 25 else "'-1'"] for i, row in enumerate(numbers)
        ),
        "abalone.csv": table(["MFI"[i % 3], *row[:6], i, i] for i, row in enumerate(numbers)),
        "housing.csv": table([[header], no_bedrooms, *districts]),
        "cifar-100-binary.tar.gz": cifar_archive(),
    }


def stand_in_encoder(name, image_size, cache):
    """Embeds a text as its length, and an image as its first pixel."""
    if name == data.TEXT_ENCODER:
        return lambda texts: torch.tensor([[float(len(text))] for text in texts])
    return lambda images: torch.tensor(images[:, 0, 0]).float()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        name = self.path[1:]
        self.server.requested.append(name)
        if name not in self.server.files:
            self.send_error(404)
            return
        content = self.server.files[name]
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: self.server.cut_off_at])

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(data, "Encoder", stand_in_encoder)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requested, server.cut_off_at = made_up_sources(), [], None
        for name, source in list(SOURCES.items()):
            content = server.files[name]
            checked = gzip.decompress(content) if source.check_unzipped else content
            checksum = hashlib.new(source.algorithm, checked).hexdigest()
            url = f"http://127.0.0.1:{server.server_port}/{name}"
            monkeypatch.setitem(SOURCES, name, replace(source, url=url, checksum=checksum))
        thread = threading.Thread(target=server.serve_forever, args=(0.005,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def build(folder):
    messages = []
    build_data(folder, messages.append)
    return messages


def built(folder, name):
    build(folder)
    with np.load(folder / name, allow_pickle=False) as arrays:
        return dict(arrays)


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def place(folder, files):
    (folder / "downloads").mkdir(parents=True)
    for name, content in files.items():
        (folder / "downloads" / name).write_bytes(content)


def test_a_full_build_downloads_each_source_once_and_writes_every_file(tmp_path, server):
    messages = "\n".join(build(tmp_path))
    assert sorted(server.requested) == sorted(SOURCES)
    assert set(contents(tmp_path)) == {*FILES, *(f"downloads/{name}" for name in SOURCES)}
    assert all(name in messages for name in FILES)
    assert all(source.url in messages for source in SOURCES.values())


def test_a_second_call_does_nothing_even_without_the_downloads(tmp_path, server):
    build(tmp_path)
    (tmp_path / "downloads").rename(tmp_path / "moved")
    before = contents(tmp_path)
    server.requested.clear()
    assert build(tmp_path) == []
    assert server.requested == []
    assert contents(tmp_path) == before


def test_an_existing_file_is_kept_and_its_source_is_not_downloaded(tmp_path, server):
    (tmp_path / "housing.npz").write_bytes(b"mine")
    build(tmp_path)
    assert (tmp_path / "housing.npz").read_bytes() == b"mine"
    assert set(SOURCES) - set(server.requested) == {"housing.csv"}


def test_files_placed_by_hand_give_the_same_data_with_no_download(tmp_path, server):
    zipped_again = gzip.compress(gzip.decompress(server.files[ZIPPED]), 1, mtime=1)
    place(tmp_path / "offline", server.files | {ZIPPED: zipped_again})
    build(tmp_path / "offline")
    assert server.requested == []
    build(tmp_path / "online")
    offline, online = contents(tmp_path / "offline"), contents(tmp_path / "online")
    assert [name for name in FILES if offline[name] != online[name]] == []


@pytest.mark.parametrize("name", ["mammography.csv", ZIPPED])
@pytest.mark.parametrize("kept", [slice(20), slice(20, None)], ids=["no end", "no start"])
def test_a_damaged_file_placed_by_hand_is_refused_and_left_alone(tmp_path, server, name, kept):
    damaged = server.files[name][kept]
    place(tmp_path, {name: damaged})
    with pytest.raises(ConfigError, match=f"{re.escape(name)} has the wrong checksum.*Delete it"):
        build(tmp_path)
    assert (tmp_path / "downloads" / name).read_bytes() == damaged


def test_a_folder_in_the_place_of_a_download_is_reported(tmp_path):
    (tmp_path / "downloads" / "mammography.csv").mkdir(parents=True)
    with pytest.raises(ConfigError, match=r"Can't read .*mammography\.csv.*Delete it"):
        build(tmp_path)


@pytest.mark.parametrize(
    ("setting", "value", "cause"),
    [
        ("files", {}, "Can't download .*404"),
        ("cut_off_at", 10, "Can't download .*10 bytes"),
        ("files", {"mammography.csv": b"<html>Please log in</html>"}, "wrong checksum"),
    ],
    ids=["missing", "cut off", "wrong checksum"],
)
def test_a_failed_download_leaves_nothing_behind(tmp_path, server, setting, value, cause):
    setattr(server, setting, value)
    with pytest.raises(ConfigError, match=cause) as raised:
        build(tmp_path)
    assert SOURCES["mammography.csv"].url in str(raised.value)
    assert f"save it as {tmp_path / 'downloads' / 'mammography.csv'}" in str(raised.value)
    assert list(tmp_path.iterdir()) == []


def test_a_missing_library_names_the_extra_and_the_build_can_go_on_later(tmp_path, monkeypatch):
    def no_library(*settings):
        raise ImportError("No module named 'transformers'")

    with monkeypatch.context() as patch:
        patch.setattr(data, "Encoder", no_library)
        with pytest.raises(ConfigError, match=r"transformers.*`lab` extra"):
            build(tmp_path)
    assert build(tmp_path)[0] == "Building banking77/features.npz"


def test_fashion_mnist_keeps_its_pixels_and_labels(tmp_path):
    arrays = built(tmp_path, "fashion-mnist.npz")
    np.testing.assert_array_equal(arrays["train_x"], IMAGES[..., None])
    np.testing.assert_array_equal(arrays["test_x"], IMAGES[1:, ..., None])
    assert (arrays["train_y"].tolist(), arrays["test_y"].tolist()) == ([9, 0, 3], [0, 3])
    assert (arrays["train_x"].dtype, arrays["train_y"].dtype) == (np.uint8, np.int64)


def test_cifar_pixels_are_the_first_of_each_class_and_point_to_their_features(tmp_path):
    features, pixels = (built(tmp_path, f"cifar100/{x}.npz") for x in ("features", "pixels"))
    assert features["classes"].tolist() == ["apple", "aquarium_fish"]
    assert features["train_y"].tolist() == [0] * 32 + [1] * 32
    assert features["train_x"].dtype == np.float16
    assert pixels["train_x"][0, 5, 7].tolist() == [1, 5, 7]
    for part, count in (("train", 30), ("test", 10)):
        images, rows = pixels[f"{part}_x"], pixels[f"{part}_index"]
        assert images[:, 0, 0, 0].tolist() == [*range(1, 2 * count, 2), *range(0, 2 * count, 2)]
        np.testing.assert_array_equal(features[f"{part}_x"][rows], images[:, 0, 0])
        np.testing.assert_array_equal(features[f"{part}_y"][rows], pixels[f"{part}_y"])


def test_banking_is_kept_as_published_and_its_features_follow_its_rows(tmp_path):
    arrays = built(tmp_path, "banking77/features.npz")
    assert (tmp_path / "banking77/train.csv").read_bytes() == BANKING
    assert arrays["classes"].tolist() == ["Refund", "card", "top_up"]
    assert arrays["train_x"].tolist() == [[18], [5], [8]]
    assert arrays["train_x"].dtype == np.float16
    assert (arrays["train_y"].tolist(), arrays["test_y"].tolist()) == ([2, 1, 0], [1])


def test_clinc_trains_on_the_validation_part_too_and_has_no_out_of_scope_requests(tmp_path):
    arrays = built(tmp_path, "clinc150/features.npz")
    train, test = ((tmp_path / f"clinc150/{x}.csv").read_text("utf-8") for x in ("train", "test"))
    assert train == 'text,label\n"say ""hi"", café",translate\nwake me,alarm\n'
    assert test == "text,label\nin french,translate\n"
    assert (arrays["train_y"].tolist(), arrays["test_y"].tolist()) == ([1, 0], [1])


@pytest.mark.parametrize(("name", "width"), [("mammography", 6), ("housing", 8), ("abalone", 10)])
def test_tables_hold_out_a_third_and_are_standardised_on_the_rest(tmp_path, name, width):
    arrays = built(tmp_path, f"{name}.npz")
    assert (arrays["train_x"].shape, arrays["test_x"].shape) == ((20, width), (10, width))
    for key in ["train_x"] if name == "mammography" else ["train_x", "train_y"]:
        assert arrays[key].dtype == np.float32
        np.testing.assert_allclose(arrays[key].mean(axis=0), 0, atol=1e-5)
        np.testing.assert_allclose(arrays[key].std(axis=0), 1, atol=1e-5)


def test_shuffled_rows_keep_their_labels(tmp_path):
    abalone, scans = built(tmp_path, "abalone.npz"), built(tmp_path, "mammography.npz")
    for part in ("train", "test"):
        np.testing.assert_allclose(abalone[f"{part}_x"][:, -1], abalone[f"{part}_y"], atol=1e-5)
    x, y = (np.concatenate([scans[f"test_{key}"], scans[f"train_{key}"]]) for key in "xy")
    assert y[np.argsort(x[:, 0])].tolist() == [0] * 25 + [1] * 5
    assert y.tolist() != sorted(y)
