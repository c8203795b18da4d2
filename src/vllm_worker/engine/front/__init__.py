"""The guards and additions around vLLM's ASGI app. They all run in the worker's own process.

installation.py lists them. Most of these modules import vLLM.
"""
