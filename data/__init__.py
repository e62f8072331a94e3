"""Datasets: readers, episode boundaries, validation against the task, downloads and writers."""
