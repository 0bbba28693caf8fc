import numpy as np
import pytest
from scipy import stats

from trainsdc.analysis.stats.intervals import clustered_share_interval, share_interval, signed_rank_interval


@pytest.mark.parametrize("count", [6, 7, 10, 23])
def test_the_signed_rank_interval_ends_where_scipy_s_exact_test_starts_to_reject(count):
    values = np.random.default_rng(count).standard_cauchy(count)
    found = signed_rank_interval(values)
    for end, outwards in ((found.low, -1e-9), (found.high, 1e-9)):
        inside, outside = (stats.wilcoxon(values - end - step, method="exact").pvalue for step in (-outwards, outwards))
        assert outside <= 0.05 < inside


def test_clusters_that_agree_give_wilson_s_interval_and_others_a_wider_one():
    assert clustered_share_interval([5, 5, 5], [100] * 3) == share_interval(15, 300)
    uneven = clustered_share_interval([15, 0, 0], [100] * 3)
    assert uneven.value == 5 and uneven.high > 2 * share_interval(15, 300).high
