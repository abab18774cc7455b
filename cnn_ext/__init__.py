"""The compiled half of cnn: an engine that runs operations, and the kernels behind them."""
