"""Search each guidance rule's scale on an equal budget, and save the results."""
