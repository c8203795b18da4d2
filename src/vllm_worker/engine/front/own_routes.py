"""Adds a route of the worker's to vLLM's app, in front of any that vLLM has for the same path."""

from collections.abc import Callable

from fastapi import FastAPI


def add_route_in_front(app: FastAPI, path: str, endpoint: Callable[..., object]) -> None:
    app.add_api_route(path, endpoint, response_model=None)
    app.routes.insert(0, app.routes.pop())  # the first route that matches gets the request
