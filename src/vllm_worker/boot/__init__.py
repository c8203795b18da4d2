"""Wires the other packages into a worker. `start.py` reads top to bottom as the boot order."""
