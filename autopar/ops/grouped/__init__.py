"""The kernels of a grouped matmul, in which each group of consecutive rows has its own matrix."""
