"""Reading labelled images, texts or ready features from wherever they are kept."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np

from fedsafe_hooks import ConfigError
from fedsafe_plugins.lab.arrays import read_arrays
from fedsafe_plugins.lab.encoders import Pixels
from fedsafe_plugins.models.llm.tables import table_records

Part = tuple[Any, Any]
"""Inputs (features, pixels or a list of texts), and a label for each."""

BUNDLED = ("digits", "breast_cancer", "diabetes")
"""Data sets that come with scikit-learn."""

_INPUT_COLUMNS = ("text", "sentence", "image", "img")
_LABEL_COLUMNS = ("label", "fine_label", "category", "intent")
_COLUMNS = f"a column among {_INPUT_COLUMNS} and one among {_LABEL_COLUMNS}"
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")


def read_source(source: str, folder: Path, image_size: int) -> tuple[Part, Part]:
    """The training and the test part. Data that comes in one part gives up every fifth example."""
    path = folder / source
    try:
        parts = _read_parts(source, path, image_size)
    except (OSError, KeyError, ValueError, ImportError, csv.Error, ConfigError) as error:
        raise ConfigError(
            f"Can't read the data {source!r} in {folder}: {str(error).rstrip('.')}. Give 'digits', "
            "an .npz or .csv file, a folder of class folders or of train.csv and test.csv, or "
            "'hub:NAME'."
        ) from error
    if len(parts) == 2:
        return parts[0], parts[1]
    [(inputs, labels)] = parts
    held_out = np.arange(len(labels)) % 5 == 0
    train, test = (
        (take(inputs, np.flatnonzero(mask)), np.asarray(labels)[mask])
        for mask in (~held_out, held_out)
    )
    return train, test


def take(inputs: Any, indices: Any) -> Any:
    """Index an array or a list of texts."""
    return [inputs[i] for i in indices] if isinstance(inputs, list) else inputs[indices]


def _read_parts(source: str, path: Path, image_size: int) -> list[Part]:
    if source in BUNDLED:
        return [_read_bundled(source)]
    if source.startswith("hub:"):
        from datasets import load_dataset

        splits = load_dataset(source.removeprefix("hub:"))
        names = [name for name in ("train", "validation", "valid", "test") if name in splits]
        return [_read_rows(list(splits[name]), image_size) for name in names[:2]]
    if path.suffix == ".npz":
        return read_arrays(path)
    split = [found for part in ("train", "test") for found in sorted(path.glob(f"{part}*"))[:1]]
    return [_read_part(part, image_size) for part in (split if len(split) == 2 else [path])]


def _read_bundled(name: str) -> Part:
    from sklearn import datasets
    from sklearn.preprocessing import scale

    data = getattr(datasets, f"load_{name}")()
    if name == "digits":
        return (data.images[..., None] * 255 / 16).astype(np.uint8), data.target
    return scale(data.data), scale(data.target) if name == "diabetes" else data.target


def _read_part(path: Path, image_size: int) -> Part:
    if not path.is_dir():
        records = table_records(path.read_text(encoding="utf-8-sig"), _is_header, _COLUMNS)
        rows = [{key: normalize("NFC", x).strip() for key, x in row.items()} for _, row in records]
        return _read_rows(rows, image_size)
    from PIL import Image

    files = [file for file in sorted(path.glob("*/*")) if file.suffix.lower() in _IMAGE_SUFFIXES]
    return _stack(map(Image.open, files), image_size), [file.parent.name for file in files]


def _is_header(names: set[str]) -> bool:
    return not (names.isdisjoint(_INPUT_COLUMNS) or names.isdisjoint(_LABEL_COLUMNS))


def _read_rows(rows: list[dict[str, Any]], image_size: int) -> Part:
    if not (rows and _is_header(set(rows[0]))):
        raise ValueError(f"it needs rows with {_COLUMNS}")
    columns = [next(filter(rows[0].__contains__, x)) for x in (_INPUT_COLUMNS, _LABEL_COLUMNS)]
    inputs, labels = ([row.get(name, "") for row in rows] for name in columns)
    for name, values in zip(columns, (inputs, labels), strict=True):
        if "" in values:
            raise ValueError(f"example {values.index('') + 1} has no {name}")
    if isinstance(inputs[0], str):
        return inputs, labels
    return _stack(inputs, image_size), labels


def _stack(images: Iterable[Any], largest: int) -> Pixels:
    """Pillow images as squares of the first one's size, or of `largest` if that is less."""
    squares: list[Pixels] = []
    for image in images:
        side = len(squares[0]) if squares else min(largest, *image.size)
        squares.append(np.array(image.convert("RGB").resize((side, side))))
    return np.stack(squares)
