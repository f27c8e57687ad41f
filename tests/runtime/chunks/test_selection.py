import numpy as np
import pytest

from kvpass.runtime.chunks import selection

RUNS = [range(10, 60), range(70, 120)]


def test_a_small_share_goes_to_the_seams():
    assert sorted(selection.by_depth(RUNS)[:4]) == [10, 11, 70, 71]


def test_a_span_is_chosen_around_what_is_read_and_reaches_further_ahead():
    interest = np.zeros(130)
    interest[40] = 1
    assert sorted(selection.best(selection.worth_of(interest), np.arange(130), 8)) == [*range(38, 46)]


def test_the_neighbours_of_a_sink_are_worth_no_more_than_those_of_other_tokens():
    interest = np.zeros(1000)
    interest[10::20], interest[10] = 1, 1e4
    worth = selection.worth_of(interest)
    assert worth[11] == worth[31] > 0


def test_each_run_has_a_deviation_of_its_own_and_one_without_samples_has_the_mean():
    samples, errors = np.array([20, 30, 80, 90]), np.array([0.01, 0.01, 0.25, 0.25])
    deviation = selection.deviation_of([*RUNS, range(120, 130)], 130, samples, errors)
    assert 0 == deviation[65] < deviation[10] == deviation[59] < deviation[125] < deviation[70]
    assert deviation[125] == pytest.approx(0.13**0.5)


def test_values_that_have_overflowed_count_as_wholly_off():
    assert selection.deviation_of(RUNS, 130, np.array([20]), np.array([np.nan]))[20] == 1
