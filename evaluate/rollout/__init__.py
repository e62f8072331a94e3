"""Run episodes in worker processes, measure them, and cache the results."""
