"""The table of patches and the one function that applies them, on modules made from the table."""

import ast
import logging
import re
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest

import vllm_worker.engine
from vllm_worker.engine import child_faults
from vllm_worker.engine.patches import missing_names, replacing
from vllm_worker.engine.patches.replacing import replace
from vllm_worker.engine.patches.rows import Feature, Patch, Purpose, Replaced
from vllm_worker.engine.patches.table import PATCHES
from vllm_worker.engine.versions import TESTED, check_version, release_of
from vllm_worker.errors import Blame, WorkerError

ENGINE = Path(vllm_worker.engine.__file__).parent
SOURCES = {str(path.relative_to(ENGINE)): path.read_text() for path in ENGINE.rglob("*.py")}
NAMES = [(patch, name) for patch in PATCHES.values() for name in patch.names]
UNTESTED = "0.99.0"


@pytest.fixture(autouse=True)
def nothing_missing(monkeypatch):
    monkeypatch.setattr(missing_names, "_missing", {})


def run_on(monkeypatch, version):
    for module in (replacing, missing_names):
        monkeypatch.setattr(module, "vllm_version", lambda: version)


def fake_packages(monkeypatch, patch, version, without=None):
    """Returns a function that tells which of the patch's names have been replaced."""
    run_on(monkeypatch, version)
    modules, places = {}, []
    for name in patch.names:
        if name.is_in(release_of(version)):
            owner = modules.setdefault(name.module, ModuleType(name.module))
            *steps, last = name.attribute.split(".")
            for step in steps:
                owner = vars(owner).setdefault(step, SimpleNamespace())
            vars(owner).setdefault(last, SimpleNamespace())
            places.append((name, owner, last))
    for name, owner, last in places:
        if name == without:
            delattr(owner, last)
    monkeypatch.setattr(replacing, "importlib", SimpleNamespace(import_module=modules.get))
    monkeypatch.setattr(replacing, "module_exists", modules.__contains__)
    return lambda: {name for name, owner, last in places if getattr(owner, last, None) == "ours"}


def apply(patch):
    replaced = [name for name in patch.names if isinstance(name, Replaced)]
    return replace(patch.id, {name.attribute: lambda _: "ours" for name in replaced})


def refused_features():
    refusals = {}
    for feature in Feature:
        try:
            missing_names.require(feature)
        except WorkerError as error:
            refusals[feature] = error
    return refusals


@pytest.mark.parametrize(("patch", "name"), NAMES, ids=[f"{p.id}-{n}" for p, n in NAMES])
def test_a_missing_name_takes_down_what_the_table_says(monkeypatch, caplog, patch, name):
    version = "{}.{}.0".format(*next(filter(name.is_in, TESTED)))
    replaced = fake_packages(monkeypatch, patch, version, without=name)
    if patch.purpose is Purpose.SPEED:
        assert not apply(patch)
        missing_names.check_start()
        assert refused_features() == {}
        said = caplog.text
        assert f"speed patch {patch.id} is off" in said
    elif patch.feature:
        assert not apply(patch)
        missing_names.check_start()
        ((feature, error),) = refused_features().items()
        assert (feature, error.code) == (patch.feature, "vllm_unsupported")
        said = error.message
    else:
        with pytest.raises(WorkerError) as raised:
            apply(patch)
        assert (raised.value.code, raised.value.blame) == ("vllm_unsupported", Blame.DEPLOYMENT)
        with pytest.raises(WorkerError):  # even if vLLM swallowed the first
            missing_names.check_start()
        said = raised.value.message
    assert re.search(rf" \d+\.\d+\S* has no {re.escape(str(name))}\.", said)
    assert name.package != "vllm" or f"vLLM {version} " in said
    assert replaced() == set()


@pytest.mark.parametrize("version", ["{}.{}.0".format(*release) for release in TESTED] + [UNTESTED])
def test_all_patches_are_on_except_those_for_speed_on_an_untested_vllm(monkeypatch, version):
    for patch in PATCHES.values():
        replaced = fake_packages(monkeypatch, patch, version)
        is_on = version != UNTESTED or patch.purpose is not Purpose.SPEED
        names = {n for n in patch.names if isinstance(n, Replaced) and n.is_in(release_of(version))}
        with apply(patch) as replacement:
            assert (bool(replacement), replaced()) == (is_on, names if is_on else set()), patch.id
        assert replaced() == set()


def test_the_log_says_what_an_untested_vllm_runs_with(caplog):
    check_version(UNTESTED)
    assert "patches for speed are off" in caplog.text
    assert "safety and correctness are on" in caplog.text


@pytest.mark.parametrize(
    ("patch_id", "makers"),
    [("unknown", {}), ("rope_settings", {}), ("rope_settings", {"get_config": id, "other": id})],
)
def test_only_the_names_of_the_table_can_be_replaced(patch_id, makers):
    with pytest.raises(LookupError):
        replace(patch_id, makers)


@pytest.fixture
def late_patch(tmp_path, monkeypatch):
    """A patch of two modules that are not loaded yet. The second lacks its name."""
    (tmp_path / "early.py").write_text("def first(): ...")
    (tmp_path / "late.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    names = [Replaced("early:first"), Replaced("late:second")]
    monkeypatch.setitem(PATCHES, "late", Patch("late", Purpose.SAFETY, "try", names))
    yield lambda: replace("late", {n.attribute: lambda _: "ours" for n in names}, at_import=True)
    for name in ("early", "late"):
        sys.modules.pop(name, None)


def test_a_patch_that_waits_for_imports_is_undone_if_a_later_module_lacks_a_name(late_patch):
    late_patch()
    assert "early" not in sys.modules
    assert __import__("early").first == "ours"
    with pytest.raises(WorkerError, match=r"has no late\.second"):
        __import__("late")
    assert callable(sys.modules["early"].first)


def test_a_module_that_is_gone_is_missed_at_once(late_patch, tmp_path):
    (tmp_path / "late.py").unlink()
    with pytest.raises(WorkerError, match=r"has no late\.second"):
        late_patch()


@pytest.mark.parametrize("patch_id", ["nan_flags", "adapter_guard"])
def test_what_a_child_process_misses_reaches_the_worker(monkeypatch, patch_id):
    monkeypatch.setenv(child_faults._FILE_VARIABLE, "")
    monkeypatch.setattr(child_faults, "_reports", None)
    child_faults.collect()
    patch = PATCHES[patch_id]
    with monkeypatch.context() as in_child:
        in_child.setattr(child_faults, "is_child", lambda: True)
        in_child.setattr(missing_names, "_missing", {})
        in_child.setattr(logging.getLogger(missing_names.__name__), "disabled", True)
        with pytest.raises(WorkerError):
            missing_names.note(patch, patch.names[0])
            missing_names.require(Feature.ADAPTERS)
    with pytest.raises(WorkerError, match=f"has no {patch.names[0]}"):
        missing_names.check_start()
        missing_names.require(Feature.ADAPTERS)


def test_each_patch_is_applied_and_each_feature_is_required_somewhere():
    code = "".join(SOURCES.values())
    assert set(re.findall(r'\breplace\(\s*"(\w+)"', code)) >= PATCHES.keys()
    required = set(re.findall(r"require\(Feature\.(\w+)", code))
    assert {patch.feature.name for patch in PATCHES.values() if patch.feature} <= required


def test_each_replaced_name_has_evidence_that_it_is_still_used():
    assert [name for _, name in NAMES if isinstance(name, Replaced) and not name.evidence] == []


def assignments_to_other_packages(source):
    """Setting a field of data is fine. This finds what replaces code, or a module's own names."""
    tree = ast.parse(source)
    nodes = list(ast.walk(tree))
    imported = {
        (alias.asname or alias.name).partition(".")[0]
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    definitions = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
    properties = [n for n in nodes if isinstance(n, definitions) and is_property(n)]
    code = {n.name for n in nodes if isinstance(n, definitions) and n not in properties}

    def is_code(value):
        if isinstance(value, ast.Tuple):
            return any(map(is_code, value.elts))
        if isinstance(value, ast.Call):
            return ast.unparse(value.func) in ("staticmethod", "functools.partial", "type")
        name = getattr(value, "id", None) or getattr(value, "attr", None)
        return isinstance(value, ast.Lambda) or name in code

    def is_foreign(target, value):
        owner, attribute = ast.unparse(target.value), target.attr
        if owner in ("self", "cls"):
            return False
        return owner.partition(".")[0] in imported or attribute.startswith("_") or is_code(value)

    for node in nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("setattr", "delattr"):
            yield ast.unparse(node)
        elif isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
            stored = [n for n in ast.walk(node) if isinstance(getattr(n, "ctx", None), ast.Store)]
            for target in stored:
                is_in_vars = re.match(r"vars\(.*\)\[|.*\.__dict__\[", ast.unparse(target))
                if is_in_vars or (
                    isinstance(target, ast.Attribute) and is_foreign(target, node.value)
                ):
                    yield ast.unparse(node)


def is_property(node):
    return any("property" in ast.unparse(decorator) for decorator in node.decorator_list)


@pytest.mark.parametrize(
    "source",
    [
        "from vllm import envs\nenvs.VLLM_X = 1",
        "import torch\ntorch.Tensor.copy_ = wrap(torch.Tensor.copy_)",
        "def ours(): ...\nllm.generate = ours",
        "def ours(): ...\nllm.a, llm.b = 1, ours",
        "llm.renderer.encode = lambda: 1",
        "class A:\n def run(self): self._llm.generate = self.run",
        "handler._private = wrap(handler._private)",
        "handler.__class__ = Ours",
        "setattr(llm, name, value)",
        "vars(model)['load_weights'] = ours",
    ],
)
def test_each_way_of_assigning_to_another_package_is_noticed(source):
    assert list(assignments_to_other_packages(source))


def test_the_engine_assigns_to_other_packages_only_through_the_one_function():
    fields_of_data = {
        # Values in a model's config, under keys that the config itself has.
        "patches/rope_settings.py": [
            "setattr(text, key, parameters[key])",
            "setattr(text, _LENGTH, stretched)",
        ]
    }
    found = {
        path: sorted(set(assignments_to_other_packages(text)) - {*fields_of_data.get(path, ())})
        for path, text in SOURCES.items()
        if path != "patches/replacing.py"
    }
    assert {path: lines for path, lines in found.items() if lines} == {}
