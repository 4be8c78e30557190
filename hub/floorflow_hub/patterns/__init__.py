"""Discovery of recurring patterns and rare periods, based on the people-flow paper, section V."""

from .discovery import discover
from .expression import self_expression
from .findings import Findings
from .solver.column_generation import Fit

__all__ = ["Findings", "Fit", "discover", "self_expression"]
