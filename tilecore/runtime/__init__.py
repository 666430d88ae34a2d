"""Compiling a traced program, and calling the result."""
