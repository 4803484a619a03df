"""FedRACE's detection as published (sections 4.2 and 4.3)."""

from functools import cache

import torch
from torch import Tensor

from fedsafe_plugins.models.classifier.deviance import (
    LEAST_HOLDERS,
    client_residuals,
    median_representations,
)


def draw_subsets(n: int, generator: torch.Generator) -> Tensor:
    """[K, size]: K = ceil(n / 2) random subsets of ceil(n / 2) among n clients."""
    half = (n + 1) // 2
    return torch.stack([torch.randperm(n, generator=generator)[:half] for _ in range(half)])


def theorem_one_cut(residuals: Tensor) -> Tensor:
    """[K, 1]: the highest honest residual, at the split that minimises the bound of Eq. 15.

    The variance is the larger of the two groups', and the honest group is the majority.
    """
    n = residuals.shape[1]
    ranked = residuals.sort(dim=1).values
    sizes = torch.arange(n // 2 + 1, n)
    honest = torch.arange(n) < sizes[:, None]
    groups = torch.stack([honest, ~honest])[:, None].double()
    groups /= groups.sum(dim=3, keepdim=True)
    means = (groups * ranked[:, None]).sum(dim=3)
    variances = (groups * (ranked[:, None] - means[..., None]).square()).sum(dim=3)
    bounds = 4 * variances.amax(dim=0) / (means[1] - means[0]).square()
    best = sizes[bounds.nan_to_num(nan=torch.inf).argmin(dim=1)]
    return ranked.gather(1, best[:, None] - 1)


def residuals_by_subset(
    heads: tuple[Tensor, Tensor], evidence: tuple[Tensor, Tensor], subsets: Tensor
) -> Tensor:
    """[K, n]: Eqs. 10 to 12, a subset at a time, so that the work stays in the cache.

    Where a subset has so few holders of a class that one could choose their median, the whole
    round's median stands in.
    """
    has_class = evidence[1]
    known = has_class.any(dim=0, keepdim=True)
    overall = cache(lambda: median_representations(*evidence, torch.arange(len(has_class))[None]))
    residuals = []
    for subset in subsets.split(1):
        medians, _ = median_representations(*evidence, subset)
        enough = has_class[subset].sum(dim=1) >= LEAST_HOLDERS
        if (known & ~enough).any():
            medians = medians.where(enough[..., None], overall()[0])
        residuals.append(client_residuals(*heads, medians, known))
    return torch.cat(residuals)
