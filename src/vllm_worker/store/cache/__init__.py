"""Where files are, and where new ones go."""
