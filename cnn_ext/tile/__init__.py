"""The register tile, and the matrix product built from it."""
