"""The rows of the table for the patches that work in the worker's own process, around the app.

Some rows replace nothing. They list the methods that a subclass of ours overrides, because an
override of a renamed method would silently never be called.
"""

from vllm_worker.engine.patches.rows import Feature, Patch, Purpose, Read, Replaced, Source

_LLM = "vllm.v1.engine.async_llm"
_RENDERER = "vllm.renderers.base"
_ONLINE = "vllm.renderers.online_renderer"
_CONNECTOR = "vllm.multimodal.media.connector"
_CHAT = "vllm.entrypoints.openai.chat_completion.serving"
_RESPONSES = "vllm.entrypoints.openai.responses.serving"
_POOLING = "vllm.entrypoints.pooling.base"
_STATE = "starlette.datastructures:State"
_HANDLER = f"{_STATE}.openai_serving_responses"

_CLIENTS = [
    Replaced("vllm.connections:global_http_connection.get_sync_client", "self.get_sync_client()"),
    Replaced("vllm.connections:global_http_connection.get_async_client", "self.get_async_client()"),
]

_ENGINE_ROWS = [
    Patch(
        "engine_client",
        Purpose.SAFETY,
        "apply a job's limits to each prompt",
        [
            Read(f"{_LLM}:AsyncLLM.generate", "self.engine_client.generate(", _CHAT),
            Read(f"{_LLM}:AsyncLLM.encode", "self.engine_client.encode(", f"{_POOLING}.serving"),
            Read(
                f"{_LLM}:AsyncLLM.abort",
                "self.engine_client.abort(",
                "vllm.entrypoints.speech_to_text.base.serving",
            ),
        ],
        relies_on=[
            Source(_LLM, "return cls("),
            Source("vllm.entrypoints.generate.beam_search.online", "-beam-"),
            Source("vllm.inputs.engine", "mm_kwargs:"),
            Source("vllm.inputs.engine", "decoder_prompt:"),
        ],
    ),
    Patch(
        "own_aborts",
        Purpose.SAFETY,
        "let a job abort only its own requests",
        [
            Replaced(
                "vllm.v1.engine.input_processor:InputProcessor.assign_request_id",
                "self.input_processor.assign_request_id(request)",
                _LLM,
            )
        ],
    ),
    Patch(
        "fair_queue",
        Purpose.SAFETY,
        "keep a job of many sequences from holding up the others",
        [
            Replaced(
                f"{_LLM}:AsyncLLM.engine_core.add_request_async",
                "self.engine_core.add_request_async(",
            )
        ],
        relies_on=[Source("vllm.v1.engine.parallel_sampling", 'f"{index}_{self.request_id}"')],
    ),
    Patch(
        "nan_watch",
        Purpose.CORRECTNESS,
        "fail a request for which the model computes NaN",
        [
            Replaced(
                "vllm.v1.engine.output_processor:OutputProcessor.process_outputs",
                "output_processor.process_outputs(",
                _LLM,
            ),
            Read(
                "vllm.v1.engine.output_processor:OutputProcessor.request_states",
                "self.request_states.get(req_id)",
            ),
        ],
        relies_on=[Source(_LLM, "EngineGenerateError() from e")],
    ),
]

_PROMPT_ROWS = [
    Patch(
        "renderer",
        Purpose.SAFETY,
        "check each chat, prompt and media part",
        [
            Read("vllm.renderers.registry:RENDERER_REGISTRY.register", ".load_renderer("),
            Read("vllm.renderers.registry:RENDERER_REGISTRY.renderers", "self.renderers["),
            Read(
                f"{_RENDERER}:BaseRenderer.render_chat",
                "self.renderer.render_chat(",
                f"{_POOLING}.io_processor",
            ),
            Read(f"{_RENDERER}:BaseRenderer.render_chat_async", ".render_chat_async(", _ONLINE),
            Read(f"{_RENDERER}:BaseRenderer.tokenize_prompt", "self.tokenize_prompt("),
            Read(f"{_RENDERER}:BaseRenderer.tokenize_prompt_async", "self.tokenize_prompt_async("),
            Read(f"{_RENDERER}:BaseRenderer.tokenize_prompts_async", ".tokenize_prompts_async("),
            Read(f"{_RENDERER}:BaseRenderer.process_for_engine", "self.process_for_engine("),
            Read(
                f"{_RENDERER}:BaseRenderer.process_for_engine_async", ".process_for_engine_async("
            ),
        ],
        relies_on=[
            Source(_RENDERER, 'get("multi_modal_uuids")'),
            Source(_RENDERER, "params.apply_pre_tokenization(self.tokenizer, prompt)"),
        ],
    ),
    Patch(
        "tokenizer_threads",
        Purpose.SAFETY,
        "keep a long prompt from holding up short ones",
        [
            Replaced(f"{_RENDERER}:BaseRenderer._executor.submit", "executor=self._executor"),
            Read(f"{_RENDERER}:BaseRenderer._executor.replace_inner", "def replace_inner("),
        ],
    ),
    Patch(
        "chat_requests",
        Purpose.CORRECTNESS,
        "render a chat with the template of its adapter",
        [Replaced(f"{_ONLINE}:OnlineRenderer.preprocess_chat", "self.preprocess_chat(")],
    ),
    Patch(
        "answer_guard",
        Purpose.CORRECTNESS,
        "keep a parser from taking an answer for reasoning",
        [
            Replaced(
                "vllm.parser.parser_manager:ParserManager.get_parser",
                "ParserManager.get_parser(",
                _CHAT,
            ),
            *(
                Read(f"vllm.parser.abstract_parser:DelegatingParser.{method}", f"def {method}(")
                for method in ("parse", "parse_delta", "extract_reasoning_streaming")
            ),
        ],
        relies_on=[Source(_RESPONSES, "ParserManager.get_parser(")],
    ),
    Patch(
        "tool_calls",
        Purpose.CORRECTNESS,
        "give a tool parser to the requests that have tools",
        [
            Replaced(
                "fastapi.applications:FastAPI.state",
                "request.app.state.openai_serving_chat",
                "vllm.entrypoints.openai.chat_completion.api_router",
            ),
            Read(f"{_STATE}._state", "self._state[key]"),
            Read(f"{_STATE}.online_renderer.parser", "self.parser", _ONLINE),
            Read(f"{_STATE}.online_renderer.enable_auto_tools", "self.enable_auto_tools", _ONLINE),
            Read(f"{_STATE}.openai_serving_chat.parser_cls", "self.parser_cls", _CHAT),
            Read(f"{_STATE}.openai_serving_chat.online_renderer", "self.online_renderer", _CHAT),
            Read(f"{_STATE}.openai_serving_chat.enable_auto_tools", ".enable_auto_tools", _CHAT),
            Read(f"{_HANDLER}.parser", "self.parser", _RESPONSES),
        ],
        Feature.TOOL_CALLS,
    ),
    Patch(
        "harmony_tools",
        Purpose.CORRECTNESS,
        "give gpt-oss a tool parser only for the requests that have tools",
        [
            Replaced(
                "vllm.parser.harmony:HarmonyParser.tool_parser_cls",
                "HarmonyParser.tool_parser_cls = ",
                "vllm.parser.parser_manager",
            )
        ],
        Feature.TOOL_CALLS,
    ),
]

_ROUTE_ROWS = [
    Patch(
        "request_limits",
        Purpose.CORRECTNESS,
        "take as many stop strings and prompts as its own limits allow",
        [
            Replaced(
                "vllm.envs:VLLM_MAX_STOP_STRINGS",
                "envs.VLLM_MAX_STOP_STRINGS",
                "vllm.entrypoints.generate.base.protocol",
            ),
            Replaced(
                "vllm.envs:VLLM_MAX_COMPLETION_PROMPTS",
                "envs.VLLM_MAX_COMPLETION_PROMPTS",
                "vllm.entrypoints.openai.completion.protocol",
            ),
        ],
    ),
    Patch(
        "first_faults",
        Purpose.SAFETY,
        "stop validating a request at the first bad item of a list",
        [
            Replaced(
                "fastapi._compat.v2:ModelField._type_adapter.validator",
                "self._type_adapter.validate_python(",
            )
        ],
    ),
    Patch(
        "error_messages",
        Purpose.SAFETY,
        "keep secrets out of error messages",
        [
            Replaced(
                "vllm.entrypoints.serve.exception_handling.error_response:sanitize_message",
                "message=sanitize_message(message)",
            )
        ],
    ),
    Patch(
        "kept_responses",
        Purpose.SAFETY,
        "keep one caller from reading another's stored response",
        [
            Replaced(
                _HANDLER,
                "request.app.state.openai_serving_responses",
                "vllm.entrypoints.openai.responses.api_router",
            ),
            Read(
                f"{_HANDLER}.create_responses",
                "handler.create_responses(",
                "vllm.entrypoints.openai.responses.api_router",
            ),
            Read(f"{_HANDLER}.create_error_response", 'param="response_id"', _RESPONSES),
            Read(f"{_HANDLER}.enable_store", "not self.enable_store", _RESPONSES),
            Read(f"{_HANDLER}.response_store", "self.response_store.get(", _RESPONSES),
            Read(f"{_HANDLER}.msg_store", "self.msg_store[request.request_id]", _RESPONSES),
        ],
        Feature.RESPONSES,
        [Source("vllm.entrypoints.openai.responses.protocol", "id=request.request_id")],
    ),
]

_MEDIA_ROWS = [
    # Without the connector nothing could refuse a URL in time, so this row stops the start.
    Patch(
        "media_connector",
        Purpose.SAFETY,
        "limit the memory that a job's media take",
        [
            Read(f"{_CONNECTOR}:MEDIA_CONNECTOR_REGISTRY.register", '.register("http")'),
            Read(f"{_CONNECTOR}:MEDIA_CONNECTOR_REGISTRY.name2class", "ExtensionManager()"),
            Read(f"{_CONNECTOR}:MediaConnector.load_from_url", "self.load_from_url("),
            Read(f"{_CONNECTOR}:MediaConnector.load_from_url_async", "self.load_from_url_async("),
            Read("vllm.envs:VLLM_MEDIA_CONNECTOR", '"VLLM_MEDIA_CONNECTOR", "http"'),
        ],
    ),
    Patch(
        "media_guard",
        Purpose.SAFETY,
        "keep media URLs away from private addresses",
        _CLIENTS,
        Feature.MEDIA_URLS,
        [Source(_CONNECTOR, "connection: HTTPConnection = global_http_connection")],
    ),
    Patch(
        "media_guard_pools",
        Purpose.SAFETY,
        "keep media URLs away from private addresses",
        [
            Replaced(
                "urllib3.poolmanager:PoolManager.pool_classes_by_scheme",
                "self.pool_classes_by_scheme[scheme]",
            ),
            Read("urllib3.connection:HTTPConnection._new_conn", "self._new_conn()"),
            Read("urllib3.connectionpool:HTTPConnectionPool.ConnectionCls", "self.ConnectionCls("),
        ],
        Feature.MEDIA_URLS,
    ),
    Patch(
        "cookies",
        Purpose.SAFETY,
        "keep the cookies of one caller's URL from the next caller's",
        _CLIENTS,
        Feature.MEDIA_URLS,
    ),
    Patch(
        "media_cache",
        Purpose.CORRECTNESS,
        "keep a refused job from spoiling its image for the next job",
        [Replaced("vllm.multimodal.cache.factories:_get_cache_type", "= _get_cache_type(")],
        Feature.MEDIA,
        [Source("vllm.multimodal.cache.factories", '== "processor_only"')],
    ),
]

FRONT_ROWS = [*_ENGINE_ROWS, *_PROMPT_ROWS, *_ROUTE_ROWS, *_MEDIA_ROWS]
