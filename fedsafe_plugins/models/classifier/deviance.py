"""How badly a last layer reads the median class representations (FedRACE, Eqs. 10 to 12)."""

import torch
from torch import Tensor

from fedsafe_plugins.kernels import inner_products, sort_rows

# The median of fewer values goes wherever one of them takes it.
LEAST_HOLDERS = 3


def shared_classes(has_class: Tensor) -> Tensor:
    """[n, C]: `has_class`, without the classes whose median one client could choose."""
    return has_class & (has_class.sum(dim=0) >= LEAST_HOLDERS)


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
    deviance = -2 * log_probabilities.diagonal(dim1=1, dim2=3).cpu().double() * known.cpu()[:, None]
    return torch.xlogy(deviance, deviance).sum(dim=2)
