"""Gives each variable one label, to minimise a sum of costs on variables and on pairs of them.

The solver sees only arrays. Its work is bounded by counts, never by the clock, so equal problems
get equal answers on every host.
"""

from autopar.solver.problem import Problem
from autopar.solver.solve import minimise, minimise_within

__all__ = ["Problem", "minimise", "minimise_within"]
