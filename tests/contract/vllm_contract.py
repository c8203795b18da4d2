"""What engine/ needs of vLLM, tried on an official wheel. `make check-vllm` runs this file.

Everything is vLLM's own except the engine core, the one part that needs kernels.
"""

import ast
import asyncio
import importlib
import inspect
import json
import operator
import os
import pkgutil
import re
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import pytest
from starlette.datastructures import State

import vllm_worker.engine
from testbed.harness import MODEL
from testbed.real_models import linked_model
from vllm_worker.engine.call import Call
from vllm_worker.engine.patches import missing_names
from vllm_worker.engine.patches.import_hooks import module_exists
from vllm_worker.engine.patches.rows import Patch
from vllm_worker.engine.patches.table import PATCHES
from vllm_worker.engine.versions import is_tested, release_of, vllm_version
from vllm_worker.jobs import JobContext, Presenter, parse_job
from vllm_worker.settings import load_settings, to_argv
from vllm_worker.vllm_facts.facts import load_facts

SOURCES = sorted(Path(vllm_worker.engine.__file__).parent.rglob("*.py"))
RELEASE = release_of(vllm_version())
# A module that exists under one of two names, by version.
MOVED = {"vllm.entrypoints.common.cli_args", "vllm.entrypoints.launchers.cli_args"}
REPLY = "Paris is the capital."
MESSAGES = [{"role": "user", "content": "Name a capital."}]


def test_the_wheel_under_check_is_the_one_imported() -> None:
    import vllm

    assert vllm.__version__ == load_facts().vllm_version == os.environ["CHECKED_VLLM_VERSION"]
    assert Path(vllm.__file__).is_relative_to(os.environ["PYTHONPATH"].split(os.pathsep)[0])


def test_every_engine_module_imports() -> None:
    for module in pkgutil.walk_packages(vllm_worker.engine.__path__, "vllm_worker.engine."):
        assert importlib.import_module(module.name)


def vllm_imports(statements: Iterable[ast.AST]) -> dict[str, Any]:
    names: dict[str, Any] = {}
    for node in statements:
        from_vllm = isinstance(node, ast.ImportFrom) and str(node.module).split(".")[0] == "vllm"
        if from_vllm and node.module not in MOVED:
            module = __import__(node.module, fromlist=[alias.name for alias in node.names])
            names |= {a.asname or a.name: getattr(module, a.name) for a in node.names}
    return names


def resolve(node: ast.expr, names: dict[str, Any]) -> Any:
    if isinstance(node, ast.Attribute) and (owner := resolve(node.value, names)) is not None:
        return getattr(owner, node.attr)
    return names.get(node.id) if isinstance(node, ast.Name) else None


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.name)
def test_what_is_used_of_vllm_exists_and_takes_those_arguments(source: Path) -> None:
    """This reaches the code that only runs on a GPU or on a second node."""
    tree = ast.parse(source.read_text())
    for definition in tree.body:
        names = vllm_imports([*tree.body, *ast.walk(definition)])
        for node in ast.walk(definition):
            if isinstance(node, ast.Attribute):
                resolve(node, names)
            elif isinstance(node, ast.Call) and callable(function := resolve(node.func, names)):
                if inspect.isbuiltin(function):  # it has no signature to read
                    continue
                keywords = {keyword.arg: None for keyword in node.keywords if keyword.arg}
                inspect.signature(function).bind(*node.args, **keywords)


def source_of(module: str) -> str:
    return inspect.getsource(importlib.import_module(module))


def has_member(owner: Any, name: str) -> bool:
    """For a class, also if only its instances get the member."""
    if hasattr(owner, name):
        return True
    if owner is State and name not in State.__annotations__:  # vLLM adds it to the app
        package = Path(importlib.import_module("vllm.entrypoints").__path__[0])
        return any(f"state.{name} = " in path.read_text() for path in package.rglob("*.py"))
    classes = [kind for kind in getattr(owner, "__mro__", ()) if kind.__module__ != "builtins"]
    declared = re.compile(rf"self\.{name}\b[^=\n]*= |self\.{name}: |^ +{name}: ", re.MULTILINE)
    return any(declared.search(inspect.getsource(kind)) for kind in classes)


@pytest.mark.parametrize("patch", PATCHES.values(), ids=PATCHES)
def test_each_name_of_the_table_exists_and_is_still_used(patch: Patch) -> None:
    for name in filter(lambda name: name.is_in(RELEASE), patch.names):
        owner = importlib.import_module(name.module)
        for step in name.attribute.split("."):
            assert has_member(owner, step), f"{name} is gone"
            if not hasattr(owner, step):
                break  # the rest is on a live object, which the `worker` fixture checks
            owner = getattr(owner, step)
        assert name.evidence in source_of(name.within or name.module), f"{name} is not used"
    for source in filter(lambda source: source.is_in(RELEASE), patch.relies_on):
        assert source.text in source_of(source.module), source


def protocols() -> Iterator[Any]:
    """Those whose docstring names a class, as `module:Class`, and perhaps "until 0.33"."""
    for source in SOURCES:
        for node in ast.walk(ast.parse(source.read_text())):
            if isinstance(node, ast.ClassDef) and "Protocol" in map(ast.unparse, node.bases):
                text = ast.get_docstring(node) or ""
                named = re.search(r"`([\w.]+):([\w.]+)`", text)
                until = re.search(r"until 0\.(\d+)", text)
                if named and not (until and int(until[1]) < RELEASE[1]):
                    yield pytest.param(node, *named.groups(), id=f"{source.stem}.{node.name}")


@pytest.mark.parametrize(("protocol", "module", "path"), list(protocols()))
def test_vllms_class_has_each_member_of_our_protocol(
    protocol: ast.ClassDef, module: str, path: str
) -> None:
    real = operator.attrgetter(path)(importlib.import_module(module))
    members = [node.name for node in protocol.body if hasattr(node, "name")]
    members += [node.target.id for node in protocol.body if isinstance(node, ast.AnnAssign)]
    assert [name for name in members if not has_member(real, name)] == []


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.name)
def test_the_variables_and_modules_that_are_named_in_strings_exist(source: Path) -> None:
    from vllm import envs

    if source.name == "table.py":  # its rows say which releases they are for
        return
    tree = ast.parse(source.read_text())
    strings = {str(node.value) for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    variables = {text for text in strings if re.fullmatch(r"VLLM_[A-Z0-9_]+", text)}
    assert variables - envs.environment_variables.keys() == set()
    modules = {text.rstrip(".") for text in strings if re.fullmatch(r"vllm(\.[a-z_0-9]*)+", text)}
    assert [
        name for name in modules - MOVED - {"vllm.general_plugins"} if not module_exists(name)
    ] == []


@pytest.mark.parametrize(
    ("folder", "words"),
    [
        ("v1/engine", "See root cause above"),
        ("v1/core", "estimated maximum model length is"),
        ("config", "derived max_model_len ("),
        ("config", "Unknown quantization method"),
        ("v1/worker", "less than desired"),
        ("model_executor/models", "failed to be inspected"),
    ],
)
def test_vllm_still_words_its_errors_as_faults_py_expects(folder: str, words: str) -> None:
    import vllm

    files = (Path(vllm.__file__).parent / folder).glob("*.py")
    assert any(words in re.sub(r'"\s+f?"', "", file.read_text()) for file in files)


def test_the_prompts_scorers_take_their_arguments_in_our_order() -> None:
    for name in PATCHES["prompt_scores"].names:
        if "PromptLogprobsWorker" in name.path and name.is_in(RELEASE):
            score = operator.attrgetter(name.attribute)(importlib.import_module(name.module))
            assert list(inspect.signature(score).parameters)[1:3] == ["logits_fn", "hidden_states"]


def test_the_sizes_of_experts_are_where_adapters_are_fitted_to_them() -> None:
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

    assert {"hidden_dim_unpadded", "intermediate_size"} <= set(FusedMoEConfig.__annotations__)


def test_every_chat_and_prompt_still_passes_our_checks() -> None:
    from vllm.renderers.online_renderer import OnlineRenderer
    from vllm.v1.engine.async_llm import AsyncLLM

    assert "self.preprocess_chat(" in inspect.getsource(OnlineRenderer)
    assert "renderer.render_chat_async(" in inspect.getsource(OnlineRenderer)
    assert "self.add_request(" in inspect.getsource(AsyncLLM.generate)


def test_the_guards_of_shared_state_sit_where_vllm_passes() -> None:
    import vllm

    needed = {
        "multimodal/cache/factories.py": ["= _get_cache_type(", '== "processor_only"'],
        "renderers/base.py": ['get("multi_modal_uuids")', "self.process_for_engine_async("],
        "entrypoints/openai/responses/api_router.py": ["handler.create_responses("],
        "entrypoints/openai/responses/protocol.py": ["id=request.request_id"],
        "v1/engine/async_llm.py": [
            ".assign_request_id(request)",
            "output_processor.process_outputs(",
            "EngineGenerateError() from e",
        ],
        "connections.py": ["self.get_sync_client()", "self.get_async_client()"],
    }
    for path, pieces in needed.items():
        text = (Path(vllm.__file__).parent / path).read_text()
        assert [piece for piece in pieces if piece not in text] == [], path


def test_a_reasoning_parser_leaves_a_plain_answer_in_content(tmp_path: Path) -> None:
    from vllm.tokenizers import get_tokenizer

    from testbed.tokenizers import write_tokenizer
    from vllm_worker.engine.parsers.candidates import new_parser_class
    from vllm_worker.engine.parsers.readings import Reading, read
    from vllm_worker.engine.parsers.samples import Sample

    tokenizer = get_tokenizer(write_tokenizer(tmp_path, "<think></think>"))
    parser = new_parser_class(tokenizer, None, "qwen3")
    for thought, reasoning in (("", ""), ("<think>Hm.</think>", "Hm.")):
        sample = Sample("Name a capital.", thought + REPLY, False, {})
        assert read(parser, tokenizer, sample) == [Reading(reasoning, REPLY, [])] * 2


def test_a_model_class_can_be_inspected_ahead_of_time() -> None:
    from vllm_worker.engine.patches.inspection import inspect_architectures

    assert inspect_architectures(["LlamaForCausalLM"]) == 1


def test_the_media_guard_sits_on_the_connection_that_vllm_fetches_with() -> None:
    from vllm.connections import global_http_connection

    from vllm_worker.engine.patches.media_guard import install_media_guard

    install_media_guard()
    with pytest.raises(Exception, match="not a public address"):
        global_http_connection.get_bytes("http://127.0.0.1:9/cat.png")
    with pytest.raises(Exception, match="not a public address"):
        asyncio.run(global_http_connection.async_get_bytes("http://127.0.0.1:9/cat.png"))


def test_a_prompts_tensors_can_be_measured_and_a_beams_steps_told() -> None:
    from vllm.entrypoints.generate.beam_search import online
    from vllm.inputs.engine import EncoderDecoderInput, MultiModalInput
    from vllm.multimodal.inputs import MultiModalKwargsItem

    from vllm_worker.engine.front.media import _bytes_in

    assert "mm_kwargs" in MultiModalInput.__annotations__
    assert "decoder_prompt" in EncoderDecoderInput.__annotations__
    assert _bytes_in({"image": [MultiModalKwargsItem.dummy(100), None]}) == 100
    assert "-beam-" in inspect.getsource(online)


def scripted_core(token_ids: list[int]) -> Any:
    """Has the real client's attributes and signatures, and answers each request with the ids."""
    from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
    from vllm.v1.engine.core_client import AsyncMPClient
    from vllm.v1.metrics.stats import SchedulerStats

    steps: asyncio.Queue[Any] = asyncio.Queue()

    async def answer(request: Any) -> None:
        output = EngineCoreOutput(request.request_id, token_ids, finish_reason=FinishReason.LENGTH)
        steps.put_nowait(EngineCoreOutputs(outputs=[output], scheduler_stats=SchedulerStats()))

    core = mock.create_autospec(AsyncMPClient, instance=True)
    core.engine_ranks_managed = [0]
    core.resources = SimpleNamespace(engine_dead=False)
    core.get_supported_tasks_async.return_value = ("generate",)
    core.add_request_async.side_effect = answer
    core.get_output_async.side_effect = steps.get
    return core


@pytest.fixture(scope="module")
def worker(tmp_path_factory) -> Iterator[SimpleNamespace]:
    from tokenizers import Tokenizer
    from vllm.platforms import current_platform
    from vllm.v1.engine.core_client import EngineCoreClient

    from vllm_worker.engine.async_engine import Engine

    configure = current_platform.check_and_update_config

    def configure_without_kernels(config: Any) -> None:
        # From 0.35 on, the CPU platform insists on Triton's CPU backend, which only kernels use.
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):
            configure(config)

    facts = load_facts()
    folder = linked_model(tmp_path_factory.mktemp("model"))
    token_ids = Tokenizer.from_file(f"{folder}/tokenizer.json").encode(REPLY).ids
    variables = {"MODEL_NAME": MODEL, "DTYPE": "float32", "ENFORCE_EAGER": "true"}
    flags = {**load_settings(variables, facts).flags, "model": folder, "max_model_len": 512}
    engine, core = Engine(), scripted_core(token_ids)
    with (
        asyncio.Runner() as runner,
        mock.patch.object(EngineCoreClient, "make_async_mp_client", return_value=core),
        mock.patch.object(current_platform, "check_and_update_config", configure_without_kernels),
    ):
        with engine.starting():
            engine.configure(to_argv(flags, facts))
            for step in (engine.launch, engine.build_app, engine.probe):
                runner.run(step())
        context = JobContext(
            served_model=MODEL,
            routes=engine.routes,
            facts=facts,
            native_stream_format="tokens",
            raw_openai_output=True,
            allowed_routes=(),
            has_chat_template=True,
        )

        async def run(job_input: dict[str, Any]) -> list[Any]:
            request = parse_job(job_input, context)
            presenter = Presenter(request, context)
            call = Call(engine.app, request, presenter)
            while not call.finished:
                await asyncio.wait_for(call.wait_for_news(), 60)
            return [output for outputs in iter(presenter.take, []) for output in outputs]

        yield SimpleNamespace(engine=engine, run=lambda job: runner.run(run(job)), ids=token_ids)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("question", [{"prompt": "Name a capital."}, {"messages": MESSAGES}])
def test_native_jobs_cross_the_app(
    worker: SimpleNamespace, question: dict[str, Any], stream: bool
) -> None:
    outputs = worker.run({**question, "stream": stream})
    assert "".join(t for output in outputs for t in output["choices"][0]["tokens"]) == REPLY
    assert outputs[-1]["usage"]["output"] == len(worker.ids)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", {"prompt": "Name a capital."}),
        ("/v1/chat/completions", {"messages": MESSAGES}),
        ("/v1/responses", {"input": "Name a capital."}),
        ("/v1/messages", {"messages": MESSAGES, "max_tokens": 20}),
    ],
)
def test_generating_routes_cross_the_app(
    worker: SimpleNamespace, route: str, body: dict[str, Any], stream: bool
) -> None:
    outputs = worker.run({"openai_route": route, "openai_input": {**body, "stream": stream}})
    assert REPLY in json.dumps(outputs)


def test_routes_that_need_no_core_answer(worker: SimpleNamespace) -> None:
    assert worker.run({"openai_route": "/v1/models"})[0]["data"][0]["id"] == MODEL
    assert worker.run({"route": "/tokenize", "body": {"prompt": REPLY}})[0]["tokens"] == worker.ids


def test_the_engine_reports_its_state(worker: SimpleNamespace) -> None:
    engine = worker.engine
    before = engine.steps
    worker.run({"prompt": "Name a capital."})
    assert engine.steps > before
    assert (engine.dead, engine.pending, engine.context_length) == (False, 0, 512)
    assert engine.load() == {"running": 0, "waiting": 0}


def test_a_start_finds_every_name_on_its_live_objects(worker: SimpleNamespace) -> None:
    assert missing_names._missing == {}


def test_vllm_finds_our_hooks_and_they_leave_the_compile_caches_key(
    worker: SimpleNamespace,
) -> None:
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.utils.import_utils import resolve_obj_by_qualname
    from vllm.v1.worker.gpu_worker import Worker

    config = worker.engine._config
    extension = resolve_obj_by_qualname(config.parallel_config.worker_extension_cls)
    assert [name for name in dir(extension) if name[:2] != "__" and hasattr(Worker, name)] == []
    assert type(get_model_loader(config.load_config)).__name__ == "CheckedLoader"
    assert callable(config.scheduler_config.get_scheduler_cls())
    assert re.search(r"Scheduler\(\s+vllm_config=", source_of("vllm.v1.engine.core"))

    compile_key = getattr(config, "compile_factors", None) or config.compute_hash
    key = compile_key()
    with (
        mock.patch.object(config.parallel_config, "worker_extension_cls", ""),
        mock.patch.object(config.scheduler_config, "scheduler_cls", None),
    ):
        assert compile_key() == key


class OwnersExtension:
    def say_hello(self) -> str:
        return "hello"


def test_an_owners_extension_and_scheduler_keep_working_under_ours(
    worker: SimpleNamespace, monkeypatch: pytest.MonkeyPatch
) -> None:
    from vllm.utils.import_utils import resolve_obj_by_qualname
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler
    from vllm.v1.core.sched.scheduler import Scheduler

    from vllm_worker.engine.hooks.scheduler import name_of_scheduler
    from vllm_worker.engine.hooks.worker_extension import WorkerExtension, name_of_extension

    class OwnersScheduler(Scheduler):
        pass

    owners = SimpleNamespace(Extension=OwnersExtension, Scheduler=OwnersScheduler)
    monkeypatch.setitem(sys.modules, "owners.code", owners)
    extension = resolve_obj_by_qualname(name_of_extension("owners.code.Extension"))
    assert isinstance(extension(), WorkerExtension)
    assert extension().say_hello() == "hello"

    def start(scheduler: Any, vllm_config: Any, structured_output_manager: Any) -> None:
        scheduler.vllm_config = vllm_config

    config = worker.engine._config
    monkeypatch.setattr(AsyncScheduler, "__init__", start)
    monkeypatch.setattr(Scheduler, "__init__", start)
    for chosen, is_async, base in (
        (None, False, Scheduler),
        (None, True, AsyncScheduler),
        ("owners.code.Scheduler", True, OwnersScheduler),
    ):
        monkeypatch.setattr(config.scheduler_config, "async_scheduling", is_async)
        grammars = SimpleNamespace(executor=ThreadPoolExecutor(1))
        new_scheduler = resolve_obj_by_qualname(name_of_scheduler(chosen))
        scheduler = new_scheduler(vllm_config=config, structured_output_manager=grammars)
        assert type(scheduler).__bases__ == (base,)
        assert grammars.executor._max_workers > 1


def test_the_release_is_listed_as_tested() -> None:
    """When all else here passes, add the release to engine/versions.py and run this again."""
    assert is_tested(os.environ["CHECKED_VLLM_VERSION"])
