"""The parser of degradation strings."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dalideg import InputError
from dalideg.degradations.syntax import ChainSpec, StepSpec, parse_mixture, parse_step

step_specs = st.builds(
    StepSpec, st.sampled_from(["jpeg", "cifar-c/fog"]), st.sampled_from([None, "1.5", "30..95"])
)
chain_specs = st.builds(ChainSpec, st.lists(step_specs, min_size=1).map(tuple), st.floats(1e-9, 1e50))


def test_parse_mixture_extracts_names_limits_and_weights():
    assert parse_mixture(" blur = 1.5 + jpeg=30..95 : 1e+1, noise") == (
        ChainSpec((StepSpec("blur", "1.5"), StepSpec("jpeg", "30..95")), 10),
        ChainSpec((StepSpec("noise"),), 1),
    )


@given(chains=st.lists(chain_specs, min_size=1))
def test_formatted_chains_parse_to_equal_chains(chains):
    assert parse_mixture(",".join(map(str, chains))) == tuple(chains)


@pytest.mark.parametrize(("text", "bounds"), [("blur=1.5", (1.5,)), ("jpeg=95..30", (95, 30))])
def test_only_a_step_with_one_bound_is_fixed(text, bounds):
    step = parse_step(text)
    assert (step.parse_bounds(), step.is_fixed) == (bounds, len(bounds) == 1)


@pytest.mark.parametrize("weight", ["", "0", "-1", "nan", "inf", "two", "1:2"])
def test_parse_mixture_rejects_invalid_weights(weight):
    with pytest.raises(InputError, match="must be a number above 0"):
        parse_mixture(f"jpeg:{weight},blur")
