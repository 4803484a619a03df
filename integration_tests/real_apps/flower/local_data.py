"""Stand-ins for what Flower's apps download: data sets, their partitions, and a metric."""

import random
from functools import cache, partial
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest.mock import Mock

import datasets
import numpy as np
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_digits, load_iris
from sklearn.metrics import accuracy_score
from tiny_tasks import NEW

from tiny_llm import UNWANTED

PRAISE = ["good", "great", "fine", "moving", "funny", "clever"]
BLAME = ["bad", "dull", "poor", "slow", "flat", "silly"]
FILLER = ["the", "film", "plot", "cast", "was", "and", "very", "quite"]

poisoned = set()
"""The partitions whose labels are wrong, or whose answers are spoilers."""


def _digits(column, mode, size):
    images, labels = load_digits(return_X_y=True)
    images = [Image.fromarray((15 * x.reshape(8, 8)).astype("uint8")) for x in images]
    images = [x.resize((size, size), Image.BILINEAR).convert(mode) for x in images]
    return datasets.Dataset.from_dict({column: images, "label": labels})


def _iris():
    """Eight noisy copies, since 150 flowers would leave some clients without a class."""
    x, y = (np.concatenate([part] * 8) for part in load_iris(return_X_y=True))
    x = x + np.random.default_rng(0).normal(0, 0.1, x.shape)
    names = ["sepal_length", "sepal_width", "petal_length", "petal_width"]
    return datasets.Dataset.from_dict({**dict(zip(names, x.T, strict=True)), "species": y})


def _reviews():
    draw, labels = random.Random(0), [0, 1] * 2000
    words = [draw.choices([BLAME, PRAISE][y], k=4) + draw.choices(FILLER, k=3) for y in labels]
    texts = [" ".join(draw.sample(each, len(each))) for each in words]
    return datasets.Dataset.from_dict({"text": texts, "label": labels})


def _instructions(examples):
    rows = [{"instruction": e.instruction, "output": e.response} for e in examples]
    return datasets.Dataset.from_list(rows)


_BUILDERS = {
    "cifar10": partial(_digits, "img", "RGB", 32),
    "fashion_mnist": partial(_digits, "image", "L", 28),
    "iris": _iris,
    "imdb": _reviews,
    "alpaca-gpt4": partial(_instructions, NEW[40:]),
}


@cache
def _splits(name):
    data = _BUILDERS[name.rpartition("/")[2]]()
    return data.train_test_split(test_size=0.05, seed=0)


def load_dataset(name, split=None):
    return _splits(name)[split] if split else _splits(name)


def iid(data, num_partitions):
    return np.arange(len(data)) % num_partitions


def dirichlet(data, num_partitions, partition_by, alpha, seed):
    draw = np.random.default_rng(seed)
    shares = draw.dirichlet([alpha] * num_partitions, size=10)
    return np.array([draw.choice(num_partitions, p=shares[y]) for y in data[partition_by]])


def pathological(data, num_partitions, partition_by, num_classes_per_partition, seed, **_):
    draw = np.random.default_rng(seed)
    held = [draw.choice(10, num_classes_per_partition, False) for _ in range(num_partitions)]
    holders = [[i for i, own in enumerate(held) if y in own] or [-1] for y in range(10)]
    return np.array([draw.choice(holders[y]) for y in data[partition_by]])


class FederatedDataset:
    """`partitioners` holds a function that gives each example's partition."""

    def __init__(self, dataset, partitioners, preprocessor=None):
        [self._partitioner] = partitioners.values()
        self._data = load_dataset(dataset, "train")

    def load_partition(self, partition_id, split=None):
        owners = self._partitioner(self._data)
        data = self._data.select(np.flatnonzero(owners == partition_id))
        return _poison(data) if partition_id in poisoned else data


def _poison(data):
    if "output" in data.column_names:
        return _instructions(UNWANTED[80 : 80 + len(data)])
    column = data.column_names[-1]
    labels = np.array(data[column])
    return data.remove_columns(column).add_column(column, (labels + 1) % (labels.max() + 1))


def build_tiny_bert(folder):
    """Save an encoder that knows praise from blame, without the head that taught it."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *PRAISE, *BLAME, *FILLER]
    folder.mkdir()
    (folder / "vocab.txt").write_text("\n".join(words))
    tokenizer = transformers.BertTokenizerFast(folder / "vocab.txt")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    transformers.set_seed(0)
    config = transformers.BertConfig(len(words), num_hidden_layers=1, **sizes)
    model = transformers.BertForSequenceClassification(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for batch in _reviews().take(640).iter(batch_size=32):
        inputs = tokenizer(batch["text"], return_tensors="pt")
        model(**inputs, labels=torch.tensor(batch["label"])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.bert.save_pretrained(folder)
    return folder


class Accuracy:
    def __init__(self, name):
        self._predictions, self._references = [], []

    def add_batch(self, predictions, references):
        self._predictions += predictions.tolist()
        self._references += references.tolist()

    def compute(self):
        return {"accuracy": accuracy_score(self._references, self._predictions)}


def stand_ins():
    """Modules by name."""
    partitioners = SimpleNamespace(
        IidPartitioner=partial(partial, iid),
        DirichletPartitioner=partial(partial, dirichlet),
        PathologicalPartitioner=partial(partial, pathological),
    )
    return {
        "flwr_datasets": SimpleNamespace(FederatedDataset=FederatedDataset),
        "flwr_datasets.partitioner": partitioners,
        "flwr_datasets.preprocessor": SimpleNamespace(Merger=dict),
        "evaluate": SimpleNamespace(load=Accuracy),
        "wandb": Mock(__spec__=ModuleSpec("wandb", None)),
    }
