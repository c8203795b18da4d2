import re

import pytest

from builder.configuration_page import PAGE, render

PAGES = [PAGE, PAGE.with_name("migrating.md")]


def examples(language):
    texts = [page.read_text() for page in PAGES]
    return [block for text in texts for block in re.findall(rf"(?s)```{language}\n(.*?)```", text)]


def test_the_configuration_page_matches_the_code(facts):
    page = PAGE.read_text()
    assert render(page, facts) == page, "run `make docs`"


@pytest.mark.parametrize("example", examples("dotenv"))
def test_documented_variables_take_effect_without_a_warning(load, example):
    pairs = [line.split("=", 1) for line in example.splitlines()]
    if len(dict(pairs)) < len(pairs):  # one variable, in forms that are said to be equivalent
        first, *others = [load(**{name: value}) for name, value in pairs]
        assert all(other == first for other in others)
    settings = load(**dict(pairs))
    assert settings.warnings == ()
    assert all(name in " ".join(settings.sources.values()) for name, _ in pairs)


@pytest.mark.parametrize("example", examples("yaml"))
def test_documented_config_files_load(load, example, tmp_path):
    (tmp_path / "vllm.yaml").write_text(example)
    settings = load(MODEL_NAME="", VLLM_CONFIG_FILE=f"{tmp_path}/vllm.yaml")
    assert f"model: {settings.model}" in example
    assert settings.warnings == ()
