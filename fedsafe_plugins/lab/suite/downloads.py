"""The public files that the suite's data is built from, and how they are downloaded."""

import gzip
import hashlib
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from fedsafe_hooks import ConfigError
from fedsafe_plugins.storage.atomic import write_atomically

_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Source:
    """A published file, with the checksum of the version that the suite uses."""

    url: str
    checksum: str
    credit: str
    algorithm: str = "sha256"
    check_unzipped: bool = False
    """The checksum is that of the unzipped content, so a copy that was zipped again passes."""

    def matches(self, content: bytes) -> bool:
        if self.check_unzipped:
            try:
                content = gzip.decompress(content)
            except (OSError, EOFError, zlib.error):
                return False
        digest = hashlib.new(self.algorithm, content, usedforsecurity=False)
        return digest.hexdigest() == self.checksum


def _github(repository: str, commit: str) -> str:
    return f"https://raw.githubusercontent.com/{repository}/{commit}"


_ZALANDO = _github("zalandoresearch/fashion-mnist", "b2617bb6d3ffa2e429640350f613e3291e10b141")
_POLYAI = _github("PolyAI-LDN/task-specific-datasets", "57ec275d8078af65b7731c2a98be812d844a6d6b")
_CLINC = _github("clinc/oos-eval", "828f8093932c8fe6ca7936c3d2e52903b1c523de")
_BROWNLEE = _github("jbrownlee/Datasets", "d20fcb6402ae34e653d4513b00f39257bb37ed7f")
_GERON = _github("ageron/handson-ml2", "1e2115277b50f6c584cd668fa30e3af309a5b136")


def _fashion_mnist(name: str, checksum: str) -> dict[str, Source]:
    # Debian's dataset-fashion-mnist has the same content under different gzip headers.
    credit = "Fashion-MNIST: Xiao, Rasul and Vollgraf, 2017. MIT licence."
    return {name: Source(f"{_ZALANDO}/data/fashion/{name}", checksum, credit, check_unzipped=True)}


def _banking77(name: str, checksum: str) -> dict[str, Source]:
    credit = "Banking77: Casanueva et al., 2020. CC BY 4.0."
    return {f"banking77-{name}": Source(f"{_POLYAI}/banking_data/{name}", checksum, credit)}


SOURCES: dict[str, Source] = {
    **_fashion_mnist(
        "train-images-idx3-ubyte.gz",
        "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    ),
    **_fashion_mnist(
        "train-labels-idx1-ubyte.gz",
        "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    ),
    **_fashion_mnist(
        "t10k-images-idx3-ubyte.gz",
        "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    ),
    **_fashion_mnist(
        "t10k-labels-idx1-ubyte.gz",
        "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    ),
    **_banking77("train.csv", "b06e26ac675513959a63135f11b94ea7786ed02da65db93a5650d8838cbc664b"),
    **_banking77("test.csv", "d12d6e3bc4c3103966ae786dc435913c0c563dfa328f5a3646d0e62cfeeb474d"),
    "clinc150.json": Source(
        f"{_CLINC}/data/data_full.json",
        "36923c3705a59e08fe9c3883d8bc2dd966ef93e22cb78ac41171782a698d56e0",
        "CLINC150: Larson et al., 2019. CC BY 3.0.",
    ),
    "mammography.csv": Source(
        f"{_BROWNLEE}/mammography.csv",
        "7d3dea3f075f30bbdbb8980e7725684059b4fe3d0f850fadd0f635f6993d8730",
        "Mammography: Woods et al., 1993.",
    ),
    "abalone.csv": Source(
        f"{_BROWNLEE}/abalone.csv",
        "eb2de13be807e9bb9ec4128b9c89b98ab23d7739121cfd17b7dde69b46ba7bf6",
        "Abalone: Nash et al., 1994, donated by Sam Waugh in 1995.",
    ),
    "housing.csv": Source(
        f"{_GERON}/datasets/housing/housing.csv",
        "8a3727f4cf54ac1a327f69b1d5b4db54c5834ea81c6e4efc0d163300022a685e",
        "California housing: Pace and Barry, 1997, from the 1990 census.",
    ),
    "cifar-100-binary.tar.gz": Source(
        "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz",
        "03b5dce01913d631647c71ecec9e9cb8",
        "CIFAR-100: Krizhevsky, 2009.",
        algorithm="md5",
    ),
}
"""Each source by the name of its file in the downloads folder."""


def read_or_download(source: Source, path: Path, on_progress: Callable[[str], None]) -> bytes:
    """The source's checked content. It is downloaded to `path` unless it is already there."""
    if path.exists():
        return _read(source, path)
    on_progress(f"Downloading {source.url} ({source.credit.rstrip('.')})")
    content = _download(source, path)
    write_atomically(path, content)
    return content


def _read(source: Source, path: Path) -> bytes:
    way_out = f"Delete it to download it again, or replace it with the file at {source.url}"
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"Can't read {path}: {error.strerror}. {way_out}") from error
    if not source.matches(content):
        raise ConfigError(
            f"{path} has the wrong checksum, so it is damaged or a different file. {way_out}"
        )
    return content


def _download(source: Source, path: Path) -> bytes:
    way_out = f"Try again, or get the file in another way and save it as {path}"
    try:
        with urlopen(source.url, timeout=_TIMEOUT_SECONDS) as response:
            content = response.read()
    except (OSError, HTTPException) as error:
        raise ConfigError(f"Can't download {source.url}: {error}. {way_out}") from error
    if not source.matches(content):
        raise ConfigError(
            f"The download from {source.url} has the wrong checksum, so it was not saved. It may "
            f"have been cut off, or a proxy may have sent something else. {way_out}"
        )
    return content
