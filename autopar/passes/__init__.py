"""Rewrites from Program to Program, before the search."""
