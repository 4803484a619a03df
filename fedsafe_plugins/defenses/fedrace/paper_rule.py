"""FedRACE's detection as published (sections 4.2 and 4.3)."""

import torch
from torch import Tensor

from fedsafe_plugins.kernels import inner_products, sort_rows


def draw_subsets(n: int, generator: torch.Generator) -> Tensor:
    """[K, size]: K = ceil(n / 2) random subsets of ceil(n / 2) among n clients."""
    half = (n + 1) // 2
    return torch.stack([torch.randperm(n, generator=generator)[:half] for _ in range(half)])


def median_representations(
    representations: Tensor, has_class: Tensor, subsets: Tensor
) -> tuple[Tensor, Tensor]:
    """Eq. 10 for each subset, over the members that have the class.

    Takes [n, C, d] and [n, C]. Returns [K, C, d], and [K, C]: whether any member has the class.
    """
    holders = has_class[subsets].sum(dim=1)
    # Absent classes sort to the end, so the middle of the holders is at a known rank.
    padded = representations + torch.where(has_class, 0, torch.inf)[..., None]
    members = padded.index_select(0, subsets.T.flatten().to(padded.device))
    ranked = sort_rows(members.view(subsets.shape[1], -1)).reshape(-1, representations.shape[2])
    cells = torch.arange(holders.numel(), device=holders.device).view_as(holders)
    lower = ranked[cells + (holders - 1).clamp(min=0) // 2 * holders.numel()]
    upper = ranked[cells + holders // 2 * holders.numel()]
    return lower.add_(upper).div_(2).nan_to_num_(posinf=0), holders > 0


def client_residuals(weights: Tensor, biases: Tensor, medians: Tensor, known: Tensor) -> Tensor:
    """[K, n]: Eqs. 11 and 12, from heads [n, C, d] and [n, C], and `median_representations`."""
    n, classes, _ = weights.shape
    logits = inner_products(medians.flatten(0, 1), weights.flatten(0, 1)).add_(biases.flatten())
    # Indexed [subset, true class, client, predicted class].
    log_probabilities = logits.view(-1, classes, n, classes).log_softmax(dim=3)
    deviance = -2 * log_probabilities.diagonal(dim1=1, dim2=3).double() * known[:, None]
    return torch.xlogy(deviance, deviance).sum(dim=2).cpu()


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
    """[K, n]: Eqs. 10 to 12, a subset at a time, so that the work stays in the cache."""
    views = (median_representations(*evidence, subset) for subset in subsets.split(1))
    return torch.cat([client_residuals(*heads, *view) for view in views])
