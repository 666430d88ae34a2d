"""Random tile programs, each with a NumPy program that says what it must compute."""

from .case import Case
from .programs import programs

__all__ = ["Case", "programs"]
