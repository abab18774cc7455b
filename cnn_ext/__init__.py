"""The compiled half of cnn: an engine that runs operations, and the kernels behind them."""

import importlib.util

if not importlib.util.find_spec("cnn_ext.engine"):
    raise ImportError(
        f"{__path__[0]} is not compiled for this Python: run sh/build.sh or, to use an installed "
        "cnn, start Python in another folder"
    )
