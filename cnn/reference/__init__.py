"""Every operator, loss and optimiser in plain NumPy: the version to read first.

An operator returns its output, and a function for its backward pass. That function takes the
output's gradient, and returns a tuple with the gradient of each input and weight:

    y, backward = linear(x, weight, bias)
    dx, dweight, dbias = backward(dy)

Arrays are (samples, channels, ...). A good order to read in is `linear`, `activations`, `losses`,
`optimizers`, `movement`, `convolution`, `pooling` and `normalization`.

Training never runs this code. The tests hold it to PyTorch, and the compiled kernels to it.
"""
