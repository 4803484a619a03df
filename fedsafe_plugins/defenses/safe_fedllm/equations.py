"""The paper's security factors. Equation numbers are the paper's."""

import math

SHARPNESS = 10.0


def calibrated(score: float, sharpness: float = SHARPNESS) -> float:
    """Eq. 13: g(s), a mild penalty up to 0.8 and a strong one above it."""
    if score <= 0.8:
        return _sigmoid(sharpness * (score - 0.4)) / 2
    return (1 + _sigmoid(sharpness * (score - 0.9))) / 2


def step_counts(
    alpha: float, beta: float, benign: int, malicious: int, decay: float
) -> tuple[float, float]:
    """Eq. 5: the decayed counts of benign and malicious steps."""
    return decay * alpha + benign, decay * beta + malicious


def step_factor(alpha: float, beta: float) -> float:
    """Eq. 6."""
    return alpha / (alpha + beta)


def client_factor(score: float, sharpness: float = SHARPNESS) -> float:
    """Eq. 7: one round's factor. Eq. 8 is its mean over a client's rounds."""
    return 1 - calibrated(score, sharpness)


def shadow_factor(malicious_share: float, suppression: float) -> float:
    """Eq. 9."""
    return math.pow(1 - malicious_share, suppression)


def _sigmoid(x: float) -> float:
    return (1 + math.tanh(x / 2)) / 2
