"""Names for our classes that also say which class they extend.

vLLM takes one worker extension and one scheduler, each by a qualified name, and the owner may have
set either. Ours must then be a subclass of the owner's. The name is all that reaches every process
on every node, so it carries the base class: "our.module.extending:their/module/Class".
"""

_PREFIX = "extending:"


def qualified_name(module: str, base: str) -> str:
    # vLLM splits a name at its last dot.
    return f"{module}.{_PREFIX}{base.replace('.', '/')}"


def base_named_by(attribute: str) -> str:
    """For a module's `__getattr__`, so any other attribute raises AttributeError."""
    if not attribute.startswith(_PREFIX):
        raise AttributeError(attribute)
    return attribute.removeprefix(_PREFIX).replace("/", ".")
