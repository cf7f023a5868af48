"""The rewrites that do not always pay. The planner chooses among them, and a plan lists its own.

Each is a Transform: a typed config, with `propose` and `apply` beside it.
"""
