import pytest

from benchmarks import solver_quality
from tests.oracles import standard_promotion

pytestmark = pytest.mark.system


def test_top_ten_of_lenet_in_twice_the_ideal_products():
    counts = solver_quality.top_ten_products(seeds=1)
    assert counts["eigsh"][0] <= 2 * counts["ideal Lanczos"][0]


@pytest.mark.slow
def test_trace_of_trained_lenet_has_a_fifth_of_hutchinsons_error():
    with standard_promotion():  # for Adam
        errors = solver_quality.trace_errors(seeds=3, probes=50)
    assert errors["trace"] <= errors["Hutchinson"] / 5
