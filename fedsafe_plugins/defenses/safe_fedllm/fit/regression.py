"""Fitting Eq. 3 to a few hundred very long vectors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedsafe_hooks import ConfigError
from fedsafe_plugins.defenses.safe_fedllm.features import unit

# scikit-learn's C. At its default of 1, no vector of length 1 comes near the paper's cut of 0.8.
INVERSE_PENALTY = 1e4


def fit_logistic(rows: Sequence[Tensor], labels: Sequence[int]) -> tuple[Tensor, float]:
    """Return the weights and bias of a logistic regression on the rows' directions."""
    from sklearn.linear_model import LogisticRegression

    if len(rows) != len(labels):
        raise ConfigError(f"There are {len(rows)} changes and {len(labels)} labels. Give one each.")
    if not all(label in (0, 1) for label in labels) or len({*map(int, labels)}) < 2:
        raise ConfigError("A probe needs changes of both kinds, labelled 0 (benign) and 1.")
    matrix = torch.empty(len(rows), len(rows[0]), dtype=torch.float32)
    for index, row in enumerate(rows):
        if not row.isfinite().all():
            raise ConfigError(f"Change {index} holds NaN or infinity. Lower the learning rate.")
        matrix[index] = unit(row)
    if not matrix.any():
        raise ConfigError("No change moves a B matrix, so a probe has nothing to learn from.")

    # The optimum lies in the rows' span, so solve there: the same answer from n columns.
    energies, axes = torch.linalg.eigh((matrix @ matrix.T).double())
    spanned = energies > 1e-6 * energies[-1]
    lengths, axes = energies[spanned].sqrt(), axes[:, spanned]
    model = LogisticRegression(class_weight="balanced", tol=1e-9, max_iter=2000)
    if "alpha" in model.get_params():  # scikit-learn 1.10 replaced C with its inverse.
        model.set_params(alpha=1 / INVERSE_PENALTY)
    else:
        model.set_params(C=INVERSE_PENALTY)
    model.fit((axes * lengths).numpy(), [int(label) for label in labels])
    mixture = axes @ (torch.from_numpy(model.coef_[0]) / lengths)
    return mixture.float() @ matrix, float(model.intercept_[0])
