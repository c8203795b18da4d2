"""Keeps Triton's compiler out of the way of a start and of running jobs."""
