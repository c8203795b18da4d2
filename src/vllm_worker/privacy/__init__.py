"""Decides what the log and the callers may see.

Most rules here are allow-lists: they name what is known to be safe, and hide the rest.
"""
