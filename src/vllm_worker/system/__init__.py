"""Disks, processes, the environment, logs and timers. Any other package may use these."""
