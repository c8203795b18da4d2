"""From the environment to a running engine. attempt.py lists the steps in order."""
