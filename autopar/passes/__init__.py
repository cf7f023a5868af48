"""The rewrites from Program to Program that always run, before the planner."""
