"""The candidate models that stand in for single updates, which validators must not see."""

import torch
from torch import Tensor

from fedsafe_hooks import Changes
from fedsafe_plugins.defenses.common import clip_factors

MAX_CLUSTERS = 14


def bijective(changes: Changes, blend: float) -> Tensor:
    """[n, n]: weights that blend each change with those that point its way, clipped to it."""
    norms = changes.norms
    siblings = changes.cosines.clamp(min=0) * clip_factors(norms, norms[:, None])
    totals = siblings.fill_diagonal_(0).sum(dim=1, keepdim=True)
    own = torch.eye(len(changes), dtype=torch.float64)
    return (1 - blend) * own + blend * (siblings / totals).where(totals > 0, own)


def cluster(changes: Changes, seed: int) -> Tensor:
    """[n]: each client's cluster, by k-means on cosine distances with the best silhouette."""
    from sklearn.metrics import silhouette_score

    # Rounded, so that float32's noise can't split clients that point the same way.
    distances = (1 - changes.cosines).fill_diagonal_(0).round(decimals=5)
    most = min(MAX_CLUSTERS, len(changes) - 1)
    splits = [labels for k in range(2, most + 1) if (labels := k_means(distances, k, seed)).any()]
    return max(
        splits,
        key=lambda labels: silhouette_score(distances.numpy(), labels.numpy()),
        default=torch.zeros(len(changes), dtype=torch.int64),
    )


def k_means(rows: Tensor, k: int, seed: int) -> Tensor:
    """Label rows from 0 up, with at most `k` labels."""
    from sklearn.cluster import KMeans

    k = min(k, len(rows.unique(dim=0)))
    labels = KMeans(k, n_init=4, random_state=seed % 2**32).fit_predict(rows.numpy())
    return torch.as_tensor(labels).unique(return_inverse=True)[1]
