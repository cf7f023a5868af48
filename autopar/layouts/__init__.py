"""How a value lies over a mesh."""
