"""The rules once more, as plain float64 loops over the rows of a matrix of changes."""

import math
from statistics import median, stdev

import numpy as np
from numpy.linalg import norm


def cosine(a, b):
    return float(a @ b / norm(a) / norm(b)) if a.any() and b.any() else 0.0


def clip(u, bound):
    return u if norm(u) <= bound else u * bound / norm(u)


def krum_order(rows, pool, neighbours):
    def score(i):
        return sum(sorted(((rows[i] - rows[j]) ** 2).sum() for j in pool if j != i)[:neighbours])

    return sorted(pool, key=score)


def multi_krum(rows, f, keep):
    return rows[krum_order(rows, range(len(rows)), len(rows) - f - 2)[:keep]].mean(axis=0)


def nearest_to_median(values, count):
    return np.mean(sorted(values, key=lambda x: (abs(x - median(values)), x))[:count])


def bulyan(rows, f):
    pool, picked = list(range(len(rows))), []
    for _ in range(len(rows) - 2 * f):
        picked.append(krum_order(rows, pool, max(1, len(pool) - f - 2))[0])
        pool.remove(picked[-1])
    return np.array([nearest_to_median(column, len(rows) - 4 * f) for column in rows[picked].T])


def geometric_median(rows):
    z = np.median(rows, axis=0)
    for _ in range(300):
        pulls = 1 / np.maximum(norm(rows - z, axis=1), 1e-12)
        z = pulls @ rows / pulls.sum()
    return z


def norm_clip(rows, bound=None):
    return np.array([clip(u, bound or median(norm(rows, axis=1))) for u in rows])


def centered_clip(rows, v, radius=None, steps=1):
    for _ in range(steps):
        v = v + norm_clip(rows - v, radius).mean(axis=0)
    return v


def nnm(rows, f):
    return np.array(
        [np.mean(sorted(rows, key=lambda v: norm(u - v))[: len(rows) - f], axis=0) for u in rows]
    )


def foolsgold(histories):
    n = len(histories)
    c = [[cosine(histories[i], histories[j]) * (i != j) for j in range(n)] for i in range(n)]
    v = [max(row) for row in c]
    a = [
        min(1, 1 - max(c[i][j] * (v[i] / v[j] if v[i] < v[j] else 1) for j in range(n)))
        for i in range(n)
    ]
    a = [0.99 if x == max(a) else max(x / max(a), 1e-12) for x in a]
    return np.clip([math.log(x / (1 - x)) + 0.5 for x in a], 0, 1)


def repeated_median_slope(y):
    ranks = range(len(y))
    return median(median((y[j] - y[i]) / (j - i) for j in ranks if j != i) for i in ranks)


def residual(rows, width=2, min_confidence=0.1):
    n = len(rows)
    corrected, totals = rows.copy(), np.zeros(n)
    spread = sum((x - (n - 1) / 2) ** 2 for x in range(n))
    for column, values in enumerate(rows.T):
        clients = np.argsort(values, kind="stable")
        y = values[clients]
        b = repeated_median_slope(y)
        a = median(y) - b * (n - 1) / 2
        r = [abs(y[x] - a - b * x) for x in range(n)]
        t = 1.4826 * (1 + 5 / (n - 1)) * median(sorted(r)[1:]) + 1e-7
        confidences = []
        for x, client in enumerate(clients):
            h = 1 / n + (x - (n - 1) / 2) ** 2 / spread
            c = min(1.0, width * math.sqrt(2 / n) * t * math.sqrt(1 - h) / r[x]) if r[x] else 1.0
            confidences.append(float(c))
            if c < min_confidence:
                corrected[client, column] = a + b * x
        totals[clients] += np.array(confidences) * stdev(confidences)
    return np.average(corrected, axis=0, weights=totals**2 if totals.any() else None)


def fltrust(rows, own):
    trust = [max(0, cosine(u, own)) for u in rows]
    return np.average([u * norm(own) / norm(u) for u in rows], axis=0, weights=trust)


def flame_cluster(rows):
    from sklearn.cluster import HDBSCAN

    distances = np.array([[0 if u is v else 1 - cosine(u, v) for u in rows] for v in rows])
    clusterer = HDBSCAN(
        min_cluster_size=len(rows) // 2 + 1,
        min_samples=1,
        metric="precomputed",
        allow_single_cluster=True,
        copy=True,
    )
    return clusterer.fit_predict((distances + distances.T).clip(0) / 2) >= 0


def flame(rows):
    return norm_clip(rows)[flame_cluster(rows)].mean(axis=0)


def dnc(rows, f):
    centred = rows - rows.mean(axis=0)
    scores = (centred @ np.linalg.svd(centred, full_matrices=False)[2][0]) ** 2
    return rows[np.argsort(scores)[: len(rows) - f]].mean(axis=0)


def flair(rounds, c):
    """Yield each round's aggregate. A round maps client ids to changes."""
    reputation, signs = {}, 0
    for round in rounds:
        n = len(round)
        reputation = {id_: 0.99 * value for id_, value in reputation.items()}
        flips = {id_: (u[np.sign(u) != signs] ** 2).sum() for id_, u in round.items()}
        order = sorted(sorted(round), key=flips.get)
        for id_ in order:
            extreme = id_ in order[:c] + order[n - c :]
            reputation[id_] = reputation.get(id_, 0) + (-(1 - 2 * c / n) if extreme else 2 * c / n)
        shares = [math.exp(reputation[id_]) for id_ in round]
        change = np.average(list(round.values()), axis=0, weights=shares)
        signs = np.sign(change)
        yield change


def fedrola(rounds, layers, similarity):
    """Yield each round's weights, with all layers drawn. `layers` are slices of a change."""
    alpha = beta = np.ones(len(rounds[0]))
    for t, rows in enumerate(rounds):
        votes = np.zeros(len(rows))
        for layer in layers:
            part = rows[:, layer]
            if similarity == "lasi":
                alike = [cosine(u, part.mean(axis=0)) for u in part]
            else:
                alike = [
                    np.mean(sorted(cosine(u, v) for v in np.delete(part, i, axis=0))[-2:])
                    for i, u in enumerate(part)
                ]
            suspects = np.array(alike) >= 0.9
            if suspects.sum() < len(rows) / 2:
                votes += suspects
        flagged = (votes == votes.max()) & (votes >= 1)
        alpha, beta = alpha + ~flagged, beta + flagged
        yield alpha / (alpha + beta) * np.where(flagged, math.tanh(0.05 * t), 1)


def flshield_representative(rows, i, blend=0.75):
    others = np.delete(rows, i, axis=0)
    q = [max(0, cosine(rows[i], u)) * min(1, norm(rows[i]) / norm(u)) for u in others]
    return (1 - blend) * rows[i] + blend * np.average(others, 0, q) if sum(q) else rows[i]


def alignins(rows, model, top=0.3, cosine_radius=1, sign_radius=1):
    majority = np.sign(np.sign(rows).sum(axis=0))

    def agreement(u):
        largest = np.argsort(-abs(u))[: int(top * len(u))]
        return np.mean(np.sign(u[largest]) == majority[largest])

    def usual(values, radius):
        return abs(np.array(values) - median(values)) < radius * np.std(values)

    kept = usual([cosine(u, model) for u in rows], cosine_radius)
    kept &= usual([agreement(u) for u in rows], sign_radius)
    bound = sorted(map(norm, rows[kept]))[(kept.sum() - 1) // 2]
    return np.mean([clip(u, bound) for u in rows[kept]], axis=0)


def robust_learning_rate(rows, counts, votes):
    rates = [1 if abs(np.sign(column).sum()) >= votes else -1 for column in rows.T]
    return rates * np.average(rows, 0, counts)


def multi_metrics_scores(models):
    def distances(a, b):
        return [(1 - cosine(a, b)) ** 2, norm(a - b, 1), abs(norm(a) - norm(b))]

    sums = np.array([np.sum([distances(a, b) for b in models], axis=0) for a in models])
    return np.array([x @ np.linalg.solve(np.cov(sums.T), x) for x in sums])


def plant_indicator(weight, inputs, labels, steps, rate, penalty):
    """Adam on a linear classifier's cross-entropy plus penalty / 2 x the distance moved."""
    start, mean, square = weight, 0, 0
    for t in range(1, steps + 1):
        chances = np.exp(inputs @ weight.T)
        errors = chances / chances.sum(axis=1, keepdims=True) - np.eye(len(weight))[labels]
        gradient = errors.T @ inputs / len(inputs)
        if t > 1:
            gradient += penalty / 2 * (weight - start) / norm(weight - start)
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        weight = weight - rate * mean / (1 - 0.9**t) / (np.sqrt(square / (1 - 0.999**t)) + 1e-5)
    return weight


def best_label_accuracy(weight, inputs, labels):
    answers = (inputs @ weight.T).argmax(axis=1)
    return max(np.mean(answers[labels == label] == label) for label in set(labels))
