"""Fetching from the Hub and from buckets."""
