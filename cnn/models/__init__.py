"""Models as users meet them: `Module`, `Sequential`, their files and their answers."""
