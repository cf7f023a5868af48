"""Runs a step's repeated layers as stages over a mesh axis.

The forward scan and the backward scan each become a loop over ticks. In a tick, every stage runs
its own layers on one micro-batch and passes the result on. The stage axis is manual in those loops,
as in a shard_map, and the search lays them out over the other axes like any others.
"""
