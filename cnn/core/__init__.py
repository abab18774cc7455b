"""What every floor uses: argument checks, arrays, parameters, threads and files."""
