"""What every floor uses: argument checks, arrays, parameters, threads and files."""

__version__ = "0.2.0"
