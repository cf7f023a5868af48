"""What users call: `parallelize`, its arguments and pins, meshes and custom ops."""
