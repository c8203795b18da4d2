"""From the environment to a running engine. attempt.py reads as the boot order."""
