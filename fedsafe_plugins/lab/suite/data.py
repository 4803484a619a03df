"""Building the suite's data sets from their public sources."""

import csv
import gzip
import io
import json
import tarfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsafe_hooks import ConfigError
from fedsafe_plugins.lab.encoders import Encoder, Pixels
from fedsafe_plugins.lab.suite.downloads import SOURCES, read_or_download
from fedsafe_plugins.storage.atomic import write_atomically

Array = NDArray[Any]
Read = Callable[[str], bytes]
"""Gives the content of a source, by its name in `SOURCES`."""
Texts = list[tuple[str, str]]
"""Texts, each with the name of its class."""

IMAGE_ENCODER = "facebook/dinov2-small"
TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
IMAGE_SIZE = 112

_PARTS = ("train", "test")
_CIFAR_IMAGES_PER_CLASS = {"train": 30, "test": 10}


def build_data(folder: Path, on_progress: Callable[[str], None]) -> None:
    """Write each of `FILES` that `folder` lacks, and download only the sources that those need.

    Sources are kept in `folder / "downloads"`, where they can also be put by hand.
    """

    def read(name: str) -> bytes:
        return read_or_download(SOURCES[name], folder / "downloads" / name, on_progress)

    for name, build in _BUILDERS.items():
        if not (folder / name).exists():
            on_progress(f"Building {name}{_NOTES.get(name, '')}")
            write_atomically(folder / name, build(read))


def _fashion_mnist(read: Read) -> bytes:
    arrays: dict[str, Array] = {}
    for part, prefix in zip(_PARTS, ("train", "t10k"), strict=True):
        arrays[f"{part}_x"] = _idx_array(read(f"{prefix}-images-idx3-ubyte.gz"))[..., None]
        arrays[f"{part}_y"] = _idx_array(read(f"{prefix}-labels-idx1-ubyte.gz")).astype(np.int64)
    return _npz(arrays)


def _idx_array(zipped: bytes) -> Array:
    """In MNIST's format, the fourth byte counts the dimensions, and their sizes follow it."""
    content = gzip.decompress(zipped)
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape.tolist())


def _cifar_pixels(read: Read) -> bytes:
    """The first images of each class, with the numbers of their rows in the features."""
    cifar = _cifar(read)
    arrays: dict[str, Array] = {}
    for part, count in _CIFAR_IMAGES_PER_CLASS.items():
        images, labels = cifar[f"{part}_x"], cifar[f"{part}_y"]
        rows = np.concatenate([np.flatnonzero(labels == y)[:count] for y in np.unique(labels)])
        arrays |= {f"{part}_x": images[rows], f"{part}_y": labels[rows], f"{part}_index": rows}
    return _npz(arrays)


def _cifar_features(read: Read) -> bytes:
    cifar = _cifar(read)
    return _npz(cifar | {f"{part}_x": _embed(IMAGE_ENCODER, cifar[f"{part}_x"]) for part in _PARTS})


def _cifar(read: Read) -> dict[str, Array]:
    """All images, sorted by class. Within a class they keep the order of the archive."""
    with tarfile.open(fileobj=io.BytesIO(read("cifar-100-binary.tar.gz"))) as archive:
        files = {
            Path(x.name).name: file.read() for x in archive if (file := archive.extractfile(x))
        }
    names = files["fine_label_names.txt"].decode().split()
    arrays: dict[str, Array] = {"classes": np.array(names)}
    for part in _PARTS:
        # A record is a coarse label, a fine label, and then the red, green and blue planes.
        records = np.frombuffer(files[f"{part}.bin"], np.uint8).reshape(-1, 2 + 3 * 32 * 32)
        records = records[np.argsort(records[:, 1], kind="stable")]
        arrays[f"{part}_x"] = records[:, 2:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1).copy()
        arrays[f"{part}_y"] = records[:, 1].astype(np.int16)
    return arrays


def _banking_csv(part: str, read: Read) -> bytes:
    return read(f"banking77-{part}.csv")


def _banking_texts(part: str, read: Read) -> Texts:
    return [(text, label) for text, label in _csv_rows(_banking_csv(part, read))[1:]]


def _clinc_csv(part: str, read: Read) -> bytes:
    table = io.StringIO()
    csv.writer(table, lineterminator="\n").writerows([("text", "label"), *_clinc_texts(part, read)])
    return table.getvalue().encode()


def _clinc_texts(part: str, read: Read) -> Texts:
    """The in-scope requests. The published validation part is added to the training part."""
    published = json.loads(read("clinc150.json"))
    rows = published["train"] + published["val"] if part == "train" else published["test"]
    return [(text, label) for text, label in rows]


def _text_features(texts_of: Callable[[str, Read], Texts], read: Read) -> bytes:
    parts = {part: texts_of(part, read) for part in _PARTS}
    classes = sorted({label for rows in parts.values() for _, label in rows})
    arrays = {"classes": np.array(classes)}
    for part, rows in parts.items():
        # Batches of similar length need less padding, so they are faster to encode.
        order = np.argsort([len(text) for text, _ in rows], kind="stable")
        arrays[f"{part}_x"] = _embed(TEXT_ENCODER, [rows[i][0] for i in order])[np.argsort(order)]
        arrays[f"{part}_y"] = np.array([classes.index(label) for _, label in rows], np.int64)
    return _npz(arrays)


def _embed(encoder: str, items: Pixels | Sequence[str]) -> Array:
    try:
        return Encoder(encoder, IMAGE_SIZE, None)(items).numpy().astype(np.float16)
    except ImportError as error:
        raise ConfigError(
            f"Can't run the encoder {encoder!r}: {error}. Install the `lab` extra and try again."
        ) from error


def _mammography(read: Read) -> bytes:
    """Six measurements of a region in a scan. The label is 1 for a calcification."""
    table = np.array(_csv_rows(read("mammography.csv")))
    return _npz(_split_table(table[:, :-1].astype(float), (table[:, -1] == "'1'").astype(np.int64)))


def _abalone(read: Read) -> bytes:
    """Three indicators for the sex and seven measurements. The target is the number of rings."""
    table = np.array(_csv_rows(read("abalone.csv")))
    x = np.column_stack([table[:, :1] == np.array(["F", "I", "M"]), table[:, 1:-1].astype(float)])
    return _npz(_split_table(x, table[:, -1].astype(float)))


def _housing(read: Read) -> bytes:
    """The features of scikit-learn's version, with logarithms for the skewed ones.

    The target is the median house value. The source has blanked the bedroom count of 207
    districts, and these are left out.
    """
    complete = [row[:9] for row in _csv_rows(read("housing.csv"))[1:] if all(row)]
    columns = np.array(complete, float).T
    longitude, latitude, age, rooms, bedrooms, people, households, income, value = columns
    skewed = np.log([rooms / households, bedrooms / households, people, people / households])
    x = np.column_stack([np.log(income), age, *skewed, latitude, longitude])
    return _npz(_split_table(x, value, clipped_tail=0.01))


def _split_table(x: Array, y: Array, clipped_tail: float = 0) -> dict[str, Array]:
    """Hold out a random third, and standardise the features and any real-valued target.

    `clipped_tail` is the share of training values that is clipped at each end of each feature.
    """
    # Unlike numpy's newer generators, RandomState gives the same order in every version.
    test, train = np.split(np.random.RandomState(0).permutation(len(y)), [len(y) // 3])
    if clipped_tail:
        x = x.clip(*np.quantile(x[train], [clipped_tail, 1 - clipped_tail], axis=0))
    x = _standardise(x, train)
    if y.dtype.kind == "f":
        y = _standardise(y, train)
    return {"train_x": x[train], "train_y": y[train], "test_x": x[test], "test_y": y[test]}


def _standardise(values: Array, train: Array) -> Array:
    return ((values - values[train].mean(axis=0)) / values[train].std(axis=0)).astype(np.float32)


def _csv_rows(content: bytes) -> list[list[str]]:
    return list(csv.reader(io.StringIO(content.decode(), newline="")))


def _npz(arrays: dict[str, Any]) -> bytes:
    archive = io.BytesIO()
    np.savez_compressed(archive, **arrays)
    return archive.getvalue()


# The quick ones come first, so that a build that is interrupted leaves as much as possible.
_BUILDERS: dict[str, Callable[[Read], bytes]] = {
    "mammography.npz": _mammography,
    "housing.npz": _housing,
    "abalone.npz": _abalone,
    "fashion-mnist.npz": _fashion_mnist,
    "banking77/train.csv": partial(_banking_csv, "train"),
    "banking77/test.csv": partial(_banking_csv, "test"),
    "clinc150/train.csv": partial(_clinc_csv, "train"),
    "clinc150/test.csv": partial(_clinc_csv, "test"),
    "banking77/features.npz": partial(_text_features, _banking_texts),
    "clinc150/features.npz": partial(_text_features, _clinc_texts),
    "cifar100/pixels.npz": _cifar_pixels,
    "cifar100/features.npz": _cifar_features,
}
_NOTES = {"cifar100/features.npz": " (without a GPU, encoding the images can take an hour)"}

FILES = tuple(_BUILDERS)
"""The paths that `build_data` writes, relative to its folder."""
