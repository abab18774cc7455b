"""Each command's options and output. Its `main` takes the arguments after its name."""
