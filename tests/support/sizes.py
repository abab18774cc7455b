"""Strategies for sizes.

They lie on both sides of the kernels' edges: vectors of 4, 8 and 16 lanes; panels of 8, 16 and
64 columns; tiles of 3, 4, 6 and 9 rows; Winograd's tiles of 2 and 4, blocks of 32 and 64;
strips of 6 to 10 pixels; dot products in runs of 1024 inputs and 66 samples; gathered panels from
24 rows and 256 deep.
"""

from hypothesis import strategies as st


def around(*edges):
    return sorted({edge + step for edge in edges for step in (-1, 0, 1)})


CHANNELS = st.sampled_from([*around(2, 4, 8, 16, 32, 48, 64), 12, 24, 80, 129])
FEW = st.sampled_from(around(2, 4, 8, 16))
FEATURES = st.sampled_from(around(2, 4, 8, 16, 64, 256, 1024, 2048))
BATCHES = st.sampled_from([*range(1, 11), *around(13, 16, 24, 32, 65, 67), 133, 257])
SIDES = st.one_of(st.integers(1, 13), st.sampled_from([16, 17, 28, 33]))


def two(draw, low, high):
    return draw(st.integers(low, high)), draw(st.integers(low, high))


def pick(draw, *options):
    return draw(st.sampled_from(options))


def signal(draw, channels=None):
    return channels or draw(CHANNELS), draw(SIDES | st.sampled_from([64, 100]))


def image(draw, channels=None):
    return channels or draw(CHANNELS), draw(SIDES), draw(SIDES)


def any_shape(draw):
    return draw(st.tuples(CHANNELS, SIDES, SIDES) | st.tuples(FEATURES) | st.tuples(FEW, SIDES))
