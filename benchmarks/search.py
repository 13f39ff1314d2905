"""The search for a peer's learning rate and batch size."""

from collections.abc import Callable

RATES = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2)
BATCH_SIZES = (1, 2, 4, 8, 16)


def climb(score: Callable[[float, int], float]) -> tuple[float, int]:
    """Moves to the best neighbour until none is better. A fixed grid could end beside the peak."""
    scores: dict[tuple[int, int], float] = {}
    here, best = None, (RATES.index(3e-4), 0)
    while here != best:
        here = row, column = best
        around = (row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)
        for i, j in (here, *around):
            if 0 <= i < len(RATES) and 0 <= j < len(BATCH_SIZES) and (i, j) not in scores:
                scores[i, j] = score(RATES[i], BATCH_SIZES[j])
        best = max(scores, key=scores.__getitem__)
    return RATES[best[0]], BATCH_SIZES[best[1]]
