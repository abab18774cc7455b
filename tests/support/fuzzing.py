"""Hypothesis strategies that damage plain data and bytes."""

import copy

from hypothesis import settings
from hypothesis import strategies as st

from cnn.nn import BUILT_IN

quick = settings(derandomize=True, deadline=None, max_examples=100, database=None)

_words = st.sampled_from([*BUILT_IN, "Sequential", "frozen", "body", "classes", "same", "lr", ""])
_numbers = st.sampled_from([-1, 0, 1, 2, 3, 10**5, 2**31, 2**63, 10**400]) | st.floats()
values = st.recursive(
    st.none() | st.booleans() | _numbers | _words | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_words, inner, max_size=2),
    max_leaves=4,
)


def places(value):
    """Every (container, key) within `value`."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@st.composite
def altered(draw, original):
    """`original` with one value replaced or removed."""
    result = copy.deepcopy(original)
    found = list(places(result))
    container, key = found[draw(st.integers(0, len(found) - 1))]
    if draw(st.integers(0, 7)):
        container[key] = draw(values)
    else:
        del container[key]
    return result


@st.composite
def spliced(draw, data, insertions):
    """`data` with a short stretch replaced."""
    start = draw(st.integers(0, len(data)))
    return data[:start] + draw(insertions) + data[start + draw(st.integers(0, 4)) :]
