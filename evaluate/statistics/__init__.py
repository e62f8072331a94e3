"""Interval estimates and hypothesis tests on arrays of scores."""
