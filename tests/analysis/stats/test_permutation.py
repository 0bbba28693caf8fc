import numpy as np
import pytest
from scipy import stats

from trainsdc.analysis.stats.permutation import exact_p, spearman


@pytest.mark.parametrize(("rho", "p"), [(0.650, 0.067), (0.867, 0.005)])
def test_the_paper_s_p_values_for_nine_points(rho, p):
    rng = np.random.default_rng(0)
    orders = (np.argsort(np.arange(9) + rng.normal(0, 2.5, 9)) for _ in range(1000))
    order = next(order for order in orders if round(1 - ((order - np.arange(9)) ** 2).sum() / 120, 3) == rho)
    assert round(spearman(range(9), order), 3) == rho
    assert round(exact_p(range(9), order), 3) == p


def test_ties_and_infinities_against_scipy():
    these, those = [1, 2, 2, 4, 5, 6], [0.3, 0.1, np.inf, 0.2, np.inf, np.inf]
    ranks = stats.rankdata(those)
    expected = stats.permutation_test(
        (stats.rankdata(these),),
        lambda order: abs(np.corrcoef(order, ranks)[0, 1]),
        permutation_type="pairings",
        alternative="greater",
    )
    assert spearman(these, those) == pytest.approx(stats.spearmanr(these, those).statistic)
    assert exact_p(these, those) == pytest.approx(expected.pvalue)


def test_a_side_of_ties_ranks_nothing():
    assert (spearman([1, 2, 3], [np.inf] * 3), exact_p([1, 2, 3], [np.inf] * 3)) == (0, 1)
