"""The functions of `torch.nn.functional`, for the tensors in a `Module`'s `forward`."""

from cnn.nn.functions.activation import *  # noqa: F403
from cnn.nn.functions.resizing import *  # noqa: F403
from cnn.nn.functions.weighted import *  # noqa: F403
from cnn.nn.functions.windows import *  # noqa: F403
