"""Turns layers into compiled programs: which operations, in which stages, on which memory."""
