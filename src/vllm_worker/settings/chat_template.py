"""Compiles a custom chat template at start, so that a fault does not wait for the first chat."""

import os
from collections.abc import Collection

from vllm_worker.settings.command_line import read_text_file
from vllm_worker.settings.values import BadValue


def load_chat_template(value: str, built_in: Collection[str]) -> str:
    """Returns the template's text. `value` is that text, a file's path, or a built-in's name.

    A built-in's name is returned unchanged. A file is read here because vLLM reads only plain
    UTF-8.
    """
    if not any(mark in value for mark in "{}\n"):
        if not os.path.exists(os.path.expanduser(value)):
            if value in built_in:
                return value
            raise BadValue("is neither a Jinja template nor a file that exists")
        value = read_text_file(value)
    _compile(value)
    return value


def _compile(template: str) -> None:
    from jinja2 import TemplateSyntaxError, nodes
    from jinja2.ext import Extension, loopcontrols
    from jinja2.parser import Parser
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class GenerationTag(Extension):
        """transformers adds `{% generation %}` to the language."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Parser) -> list[nodes.Node]:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = ImmutableSandboxedEnvironment(extensions=[GenerationTag, loopcontrols])
    try:
        tree = environment.parse(template)
        environment.compile(tree)  # finds unknown filters, which parsing does not
    except TemplateSyntaxError as error:
        cause = (error.message or "").rstrip(".")
        raise BadValue(f"is not a valid Jinja template: line {error.lineno}: {cause}") from error
    except (SyntaxError, RecursionError) as error:
        raise BadValue(f"is not a valid Jinja template: {error}") from error
    if not any(name.name == "messages" for name in tree.find_all(nodes.Name)):
        raise BadValue("never uses `messages`, so every chat would get the same prompt")
