"""The caches on disk: finding a model's files in them, and writing new files to them."""
