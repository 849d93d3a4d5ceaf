import numpy as np
import pytest
from scipy import stats

from flatness.decisions.studies.correlations import correlation
from flatness.statistics import Mean, paired_share, share


def coverage(estimates, truth):
    return np.mean([estimate.low <= truth <= estimate.high for estimate in estimates])


def test_the_interval_of_a_long_tailed_mean_covers():
    samples = np.random.default_rng(0).lognormal(size=(2000, 200))
    assert 0.935 < coverage([Mean.of(sample).estimate() for sample in samples], np.exp(0.5)) < 0.975


def test_examples_that_share_a_draw_widen_the_interval_as_they_should():
    generator, groups = np.random.default_rng(0), np.arange(256) // 8
    samples = generator.normal(size=(2000, 32))[:, groups] + generator.normal(size=(2000, 256))
    assert 0.935 < coverage([Mean.of(sample, groups).estimate() for sample in samples], 0) < 0.975
    assert coverage([Mean.of(sample).estimate() for sample in samples], 0) < 0.75


@pytest.mark.parametrize("count", [0, 3, 40])
def test_a_share_has_wilsons_interval(count):
    estimate, expected = share(np.arange(40) < count), stats.binomtest(count, 40).proportion_ci(method="wilson")
    assert (estimate.low, estimate.high) == pytest.approx(tuple(expected))


def test_a_paired_difference_of_shares_covers():
    changes = np.random.default_rng(0).choice([-1, 0, 1], p=[0.01, 0.96, 0.03], size=(2000, 200))
    assert coverage([paired_share(each > 0, each < 0) for each in changes], 0.02) > 0.935


def test_correlations_are_pearsons_and_spearmans():
    first, second = [1, 2, 2, 4, 7, 9], [2, 1, 4, 4, 9, 8]
    pearson = correlation(first, second)
    assert (pearson.low, pearson.high) == pytest.approx(
        tuple(stats.pearsonr(first, second).confidence_interval()), abs=1e-4
    )
    assert correlation(first, second, of_ranks=True).value == pytest.approx(stats.spearmanr(first, second).statistic)
    assert correlation(range(5), range(5), of_ranks=True).low < 0.5
    assert correlation(first, [1] * 6) is correlation([1, 2, 3], [1, 2, 4]) is None


@pytest.mark.parametrize(("runs", "epochs"), [(3, 10), (8, 6), (20, 3)])
def test_correlations_cover_although_the_checkpoints_of_a_run_are_alike(runs, epochs):
    generator, groups = np.random.default_rng(0), np.arange(runs * epochs) // epochs
    draws = generator.multivariate_normal([0, 0], [[1, 0.5], [0.5, 1]], (150, runs, epochs + 1))
    samples = (draws[:, :, :1] + 0.5 * draws[:, :, 1:]).reshape(150, -1, 2).transpose(0, 2, 1)
    assert coverage([correlation(*each) for each in samples], 0.5) < 0.9
    assert 0.91 < coverage([correlation(*each, groups) for each in samples], 0.5) < 1
    assert coverage([correlation(*each, groups, of_ranks=True) for each in samples], 6 / np.pi * np.arcsin(0.25)) > 0.91
    alone = correlation(*samples[0], groups * 0)
    assert (alone.low, alone.high) == (-1, 1)
