"""The methods of convolution."""
