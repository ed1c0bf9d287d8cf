from hypothesis import given
from hypothesis import strategies as st

from taskbay_tools import tokens


@given(st.lists(st.sampled_from(list(b"aBbE 0.\n\0\xff")), max_size=40).map(bytes), st.integers(0, 120))
def test_the_shortcuts_let_nothing_through_that_the_estimate_refuses(data, most):
    assert not tokens.fits(data, most) or tokens.estimate(data) <= most
