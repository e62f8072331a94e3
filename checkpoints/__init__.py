"""The shipped planners and vehicle priors."""
