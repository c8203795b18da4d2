"""From the environment to a running engine. sequence.py reads as the boot order."""
