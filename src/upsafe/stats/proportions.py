"""One rate and its interval."""

from scipy.stats import binomtest


def clopper_pearson(successes: int, n: int, confidence: float = 0.95) -> tuple[float, float]:
    """The exact interval. It never covers less than it says, and has a width at 0 and 100 %."""
    interval = binomtest(successes, n).proportion_ci(confidence, method="exact")
    return float(interval.low), float(interval.high)
