"""Turns a graph into a plan's operations: a file for each operator, forward beside backward."""
