"""Sweeps: `grid` expands a file into `cells`, `runner` crafts them, and `scoring` scores them."""
