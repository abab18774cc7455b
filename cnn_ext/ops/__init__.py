"""Every operation but convolution."""
