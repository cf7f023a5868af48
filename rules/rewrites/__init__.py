"""Ways to restate ops so that they split better. Each keeps the program's values exactly."""
