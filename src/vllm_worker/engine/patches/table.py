"""Every name in another package that the engine replaces, and every private one that it reads.

`replacing.replace` takes no name that is not here. The contract test checks each row against the
releases of vLLM. This module does not import vLLM.

Some rows replace nothing. They list the methods that a subclass of ours overrides, because an
override of a renamed method would silently never be called.
"""

from vllm_worker.engine.patches.rows import Feature, Patch, Purpose, Read, Replaced, Source

_FIRST_RUNNER = "vllm.v1.worker.gpu_model_runner"
_SECOND_RUNNER = "vllm.v1.worker.gpu.model_runner"
_CPU_RUNNER = "vllm.v1.worker.cpu.standalone_model_runner"
_LOADERS = "vllm.model_executor.model_loader"
_SAMPLING = "vllm.v1.sample.ops.topk_topp"
_ADAPTER_READER = "vllm.lora.worker_manager"
_XGRAMMAR = "vllm.v1.structured_output.backend_xgrammar"
_ASYNC_LLM = "vllm.v1.engine.async_llm"
_SCHEDULER = "vllm.v1.core.sched.scheduler"
_ANY_MODEL = "vllm.model_executor.models.llama:LlamaForCausalLM"  # it stands for the live model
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

_SHARD_ORDER = [
    Read(f"{_LOADERS}.weight_utils:_natural_sort_key"),
    *(
        Read(f"{_LOADERS}.default_loader:DefaultModelLoader.{name}", f"self.{name}(")
        for name in ("_prepare_weights", "_get_weights_iterator")
    ),
]

_MODEL_ROWS = [
    Patch(
        "tokenizer_label",
        Purpose.CORRECTNESS,
        "load a tokenizer that keeps a text as it is",
        [Replaced("vllm.tokenizers.hf:AutoTokenizer", "AutoTokenizer.from_pretrained(")],
    ),
    Patch(
        "rope_settings",
        Purpose.CORRECTNESS,
        "apply rope scaling without losing the model's other rope settings",
        [Replaced("vllm.config.model:get_config", "hf_config = get_config(")],
    ),
    Patch(
        "checked_loaders",
        Purpose.CORRECTNESS,
        "refuse a model with missing weights",
        [
            Read(f"{_LOADERS}:_LOAD_FORMAT_TO_MODEL_LOADER"),
            Read(f"{_LOADERS}.base_loader:BaseModelLoader.load_model", ".load_model(", _LOADERS),
            Read(f"{_LOADERS}.base_loader:BaseModelLoader.load_weights", "self.load_weights(model"),
        ],
        relies_on=[Source(f"{_LOADERS}.default_loader", "self.enable_weights_track")],
    ),
    Patch(
        "watched_writes",
        Purpose.CORRECTNESS,
        "see which parameters the weights fill",
        [
            Replaced("torch:Tensor.copy_", ".copy_(", "vllm.model_executor.parameter"),
            Replaced("torch:Tensor.zero_", "param.zero_()", f"{_LOADERS}.weight_utils"),
        ],
    ),
    Patch(
        "reported_weights",
        Purpose.CORRECTNESS,
        "see which parameters the model says that it has loaded",
        [Replaced(f"{_ANY_MODEL}.load_weights", ".load_weights(", f"{_LOADERS}.default_loader")],
    ),
    Patch(
        "nan_flags",
        Purpose.CORRECTNESS,
        "fail a job for which the model computes NaN",
        [
            Replaced(
                "vllm.envs:VLLM_COMPUTE_NANS_IN_LOGITS",
                "envs.VLLM_COMPUTE_NANS_IN_LOGITS",
                "vllm.v1.worker.gpu.sample.sampler",
            ),
            Replaced("vllm.v1.worker.gpu.sample.sampler:get_num_nans", "= get_num_nans(logits)"),
            Replaced(
                "vllm.v1.worker.gpu.spec_decode.rejection_sampler:get_num_nans",
                "= get_num_nans(logits)",
            ),
            Replaced(
                "vllm.v1.worker.cpu.sampler:get_num_nans", "= get_num_nans(logits)", since=(0, 34)
            ),
            Replaced(f"{_SECOND_RUNNER}:GPUModelRunner.sample", "self.sample("),
            Replaced(f"{_FIRST_RUNNER}:GPUModelRunner._sample", "self._sample(", until=(0, 33)),
            Replaced(
                f"{_FIRST_RUNNER}:count_nans_per_row", "count_nans_per_row(logits)", until=(0, 33)
            ),
        ],
        relies_on=[
            Source(_SECOND_RUNNER, "return sampler_output,"),
            Source(_SCHEDULER, "num_nans_in_logits=request.num_nans_in_logits"),
        ],
    ),
    Patch(
        "spawn_check",
        Purpose.CORRECTNESS,
        "spawn the engine when a fork could not use the GPU",
        [Replaced("vllm.utils.system_utils:_maybe_force_spawn", "    _maybe_force_spawn()")],
    ),
    Patch(
        "vllm_facts",
        Purpose.CORRECTNESS,
        "know which kinds of model vLLM can read",
        [Read("vllm.transformers_utils.config:_CONFIG_REGISTRY")],
    ),
    Patch(
        "media_a_step",
        Purpose.SAFETY,
        "bound the memory that a CPU takes to encode media",
        [Read("vllm.config.scheduler:SchedulerConfig.max_num_encoder_input_tokens")],
        Feature.MEDIA,
    ),
]

_LOG_ROWS = [
    Patch(
        "warning_text",
        Purpose.SAFETY,
        "keep jobs' text out of Python's warnings",
        [Replaced("warnings:formatwarning", "formatwarning")],
    ),
    Patch(
        "grammar_warnings",
        Purpose.SAFETY,
        "keep jobs' schemas and regexes out of the log",
        [
            *(
                Replaced(f"xgrammar:Grammar.from_{kind}", f"xgr.Grammar.from_{kind}", _XGRAMMAR)
                for kind in ("ebnf", "json_schema", "lark", "regex", "structural_tag")
            ),
            Replaced(
                f"{_XGRAMMAR}:XgrammarBackend.compile_grammar",
                "backend.compile_grammar(",
                "vllm.v1.structured_output",
            ),
        ],
        Feature.STRUCTURED_OUTPUT,
    ),
]

_ADAPTER_ROWS = [
    Patch(
        "adapter_guard",
        Purpose.CORRECTNESS,
        "add an adapter to every rank or to none",
        [
            Replaced(
                "vllm.v1.executor.abstract:Executor.add_lora",
                "model_executor.add_lora(",
                "vllm.v1.engine.core",
            )
        ],
        Feature.ADAPTERS,
    ),
    Patch(
        "adapter_fit",
        Purpose.CORRECTNESS,
        "check that an adapter fits the model",
        [
            Replaced(
                f"{_ADAPTER_READER}:WorkerLoRAManager._lora_model_cls",
                "_lora_model_cls.from_local_checkpoint(",
            ),
            Read(f"{_ADAPTER_READER}:WorkerLoRAManager._adapter_manager"),
            Read(f"{_ADAPTER_READER}:WorkerLoRAManager._load_adapter"),
            Read("vllm.lora.lora_model:LoRAModel.from_lora_tensors", "cls.from_lora_tensors("),
            Read("vllm.lora.model_manager:LoRAModelManager._match_target_modules"),
            Read("vllm.lora.model_manager:LoRAModelManager._convert_3d_to_2d_moe_lora"),
        ],
        Feature.ADAPTERS,
        [Source("vllm.v1.worker.lora_model_runner_mixin", "self.lora_manager = ")],
    ),
    Patch(
        "rows_without_adapter",
        Purpose.CORRECTNESS,
        "keep adapters off the jobs that have none, on a CPU",
        [
            Replaced(
                f"vllm.lora.ops.torch_ops.lora_ops:{name}",
                f" {name}(",
                "vllm.lora.punica_wrapper.punica_cpu",
            )
            for name in ("bgmv_shrink", "bgmv_expand", "bgmv_expand_slice")
        ],
        Feature.ADAPTERS,
    ),
    Patch(
        "prompt_scores",
        Purpose.CORRECTNESS,
        "score each prompt with its own job's adapter",
        [
            Replaced(
                "vllm.lora.model_manager:LoRAModelManager.set_adapter_mapping",
                "_adapter_manager.set_adapter_mapping(",
                _ADAPTER_READER,
            ),
            Replaced(
                f"{_FIRST_RUNNER}:GPUModelRunner._get_prompt_logprobs_dict",
                "self._get_prompt_logprobs_dict(",
                until=(0, 33),
            ),
            *(
                Replaced(f"{worker}.{method}", f"_worker.{method}(", runner, since=since)
                for method in ("compute_prompt_logprobs", "compute_prompt_token_id_logprobs")
                for worker, runner, since in (
                    (
                        "vllm.v1.worker.gpu.sample.prompt_logprob:PromptLogprobsWorker",
                        _SECOND_RUNNER,
                        None,
                    ),
                    ("vllm.v1.worker.cpu.logprob:CPUPromptLogprobsWorker", _CPU_RUNNER, (0, 34)),
                )
            ),
        ],
        Feature.ADAPTERS,
        [Source("vllm.lora.model_manager", ".lora_manager = self")],
    ),
    Patch(
        "logits_by_token",
        Purpose.CORRECTNESS,
        "score each prompt with its own job's adapter",
        [
            Replaced(
                f"{_ANY_MODEL}.compute_logits", ".compute_logits(", _FIRST_RUNNER, until=(0, 33)
            )
        ],
        Feature.ADAPTERS,
    ),
    Patch(
        "private_adapters",
        Purpose.SAFETY,
        "keep one caller's adapter from the others",
        [
            Replaced(
                "vllm.entrypoints.openai.models.serving:OpenAIServingModels.show_available_models",
                ".show_available_models()",
                "vllm.entrypoints.openai.models.api_router",
            ),
            Replaced(
                "vllm.v1.engine.output_processor:OutputProcessor.update_scheduler_stats",
                ".update_scheduler_stats(",
                _ASYNC_LLM,
            ),
            Replaced(
                "vllm.v1.engine.input_processor:InputProcessor._get_mm_identifier",
                "self._get_mm_identifier(",
            ),
            Replaced(
                "vllm.entrypoints.serve.engine.serving:BaseServing._get_message_types",
                "self._get_message_types(request)",
            ),
        ],
        Feature.ADAPTERS,
    ),
]

_ENGINE_ROWS = [
    Patch(
        "engine_client",
        Purpose.SAFETY,
        "apply a job's limits to each prompt",
        [
            Read(f"{_ASYNC_LLM}:AsyncLLM.generate", "self.engine_client.generate(", _CHAT),
            Read(
                f"{_ASYNC_LLM}:AsyncLLM.encode", "self.engine_client.encode(", f"{_POOLING}.serving"
            ),
            Read(
                f"{_ASYNC_LLM}:AsyncLLM.abort",
                "self.engine_client.abort(",
                "vllm.entrypoints.speech_to_text.base.serving",
            ),
        ],
        relies_on=[
            Source(_ASYNC_LLM, "return cls("),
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
                _ASYNC_LLM,
            )
        ],
    ),
    Patch(
        "fair_queue",
        Purpose.SAFETY,
        "keep a job of many sequences from holding up the others",
        [
            Replaced(
                f"{_ASYNC_LLM}:AsyncLLM.engine_core.add_request_async",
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
                _ASYNC_LLM,
            ),
            Read(
                "vllm.v1.engine.output_processor:OutputProcessor.request_states",
                "self.request_states.get(req_id)",
            ),
        ],
        relies_on=[Source(_ASYNC_LLM, "EngineGenerateError() from e")],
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

_SPEED_ROWS = [
    Patch(
        "lighter_imports",
        Purpose.SPEED,
        "leave out of vLLM's import what a start does not use",
        [],  # it changes when modules are imported, and no name in them
        relies_on=[Source("vllm.multimodal.audio", "scipy.signal")],
    ),
    Patch(
        "late_inductor",
        Purpose.SPEED,
        "import the back end of torch's compiler only when something is compiled",
        [Read("vllm.env_override:_patch_inductor_fallback_allow_list", until=(0, 32))],
    ),
    Patch(
        "package_index",
        Purpose.SPEED,
        "spare transformers reading every package's list of files",
        [
            Replaced(
                "importlib.metadata:packages_distributions",
                "importlib.metadata.packages_distributions()",
                "transformers.utils.import_utils",
            )
        ],
    ),
    Patch(
        "model_index",
        Purpose.SPEED,
        "spare transformers reading the source of all its models",
        [
            Replaced(
                "transformers.utils.import_utils:create_import_structure_from_path",
                "= create_import_structure_from_path(",
            )
        ],
    ),
    Patch(
        "module_of_frame",
        Purpose.SPEED,
        "spare torch a search of all modules for each operator that is defined",
        [Replaced("inspect:getmodule", "getmodule(object")],
    ),
    Patch(
        "model_inspection",
        Purpose.SPEED,
        "inspect a model's class without importing vLLM again",
        [
            Replaced(
                "vllm.model_executor.models.registry:_run_in_subprocess", "= _run_in_subprocess("
            ),
            Read("vllm.model_executor.models.registry:_try_inspect_model_cls.cache_clear"),
        ],
    ),
    Patch(
        "fusion_sizes",
        Purpose.SPEED,
        "keep CUDA closed while vLLM configures itself, so that the engine can be forked",
        [
            Replaced(
                "vllm.config.compilation:PassConfig.default_fi_allreduce_fusion_max_size_mb",
                "self.default_fi_allreduce_fusion_max_size_mb()",
                until=(0, 34),
            )
        ],
    ),
    Patch(
        "cuda_opener",
        Purpose.SPEED,
        "name the import that keeps the engine from being forked",
        [Read("torch.cuda:_lazy_call")],
    ),
    Patch(
        "fork_on_cpu",
        Purpose.SPEED,
        "fork the engine on a CPU, where vLLM would spawn it",
        [],  # it only sets a variable
        relies_on=[Source("vllm.platforms.cpu", "VLLM_WORKER_MULTIPROC_METHOD")],
    ),
    Patch(
        "work_during_load",
        Purpose.SPEED,
        "import the app and copy the tokenizer while the engine loads the model",
        [
            Replaced("vllm.v1.engine.utils:wait_for_engine_startup", "  wait_for_engine_startup("),
            Replaced(
                "vllm.renderers.hf:maybe_make_thread_pool", "maybe_make_thread_pool(", until=(0, 34)
            ),
            Replaced(
                "vllm.renderers.base:maybe_make_thread_pool",
                "maybe_make_thread_pool(",
                since=(0, 35),
            ),
        ],
    ),
    Patch(
        "frozen_imports",
        Purpose.SPEED,
        "keep the garbage collector from visiting what the engine has imported",
        [
            Replaced(
                "vllm.v1.worker.gpu_worker:Worker.load_model",
                ".load_model()",
                "vllm.v1.executor.uniproc_executor",
            )
        ],
    ),
    Patch(
        "frozen_after_capture",
        Purpose.SPEED,
        "keep the garbage collector from visiting all objects after CUDA graphs are captured",
        [
            Replaced(
                "vllm.utils.gc_utils:freeze_gc_for_cudagraph_capture",
                "with freeze_gc_for_cudagraph_capture()",
                _SECOND_RUNNER,
            )
        ],
    ),
    Patch(
        "unused_tilelang",
        Purpose.SPEED,
        "leave TileLang unloaded for a model that does not use it",
        [
            Replaced(
                "vllm.utils.jit_monitor:_setup_tilelang_jit_hook", "  _setup_tilelang_jit_hook()"
            )
        ],
    ),
    Patch(
        "sampler_kernels",
        Purpose.SPEED,
        "let jobs go on while the kernels for top-k and top-p are compiled",
        [
            Replaced(
                f"{_SAMPLING}_triton:apply_top_k_top_p_triton",
                "apply_top_k_top_p_triton(",
                f"{_SAMPLING}_sampler",
            ),
            Replaced(
                f"{_SAMPLING}_sampler:register_top_k_top_p_warmups",
                "  register_top_k_top_p_warmups()",
                _SECOND_RUNNER,
            ),
        ],
    ),
    Patch(
        "missing_kernels",
        Purpose.SPEED,
        "learn that a kernel is missing before Triton compiles it",
        [
            Replaced(f"triton.knobs:runtime.{hook}", f"runtime.{hook}", "triton.runtime.jit")
            for hook in ("jit_cache_hook", "jit_post_compile_hook")
        ],
        relies_on=[Source("triton.runtime.jit", "'specialization_data'")],
    ),
    Patch(
        "arriving_weights",
        Purpose.SPEED,
        "load each shard as soon as it has been downloaded",
        _SHARD_ORDER,
        relies_on=[Source(f"{_LOADERS}.default_loader", "self._encoder_only_lm_prefixes")],
    ),
    Patch(
        "large_weights",
        Purpose.SPEED,
        "read weights that do not fit in memory in large blocks, ahead of the loader",
        _SHARD_ORDER,
        relies_on=[
            Source(f"{_LOADERS}.default_loader", "self.local_expert_ids"),
            Source(f"{_LOADERS}.weight_utils", "for name in f.keys():"),
        ],
    ),
    Patch(
        "lazy_kv_cache",
        Purpose.SPEED,
        "spare a CPU from zeroing its KV cache",
        [
            Replaced(
                "vllm.v1.worker.utils:allocate_kv_cache",
                "= allocate_kv_cache(",
                "vllm.v1.worker.gpu.attn_utils",
            )
        ],
    ),
    Patch(
        "fresh_pages",
        Purpose.SPEED,
        "spare a CPU from zeroing its KV cache",
        [Replaced("torch:zeros", "torch.zeros(", "vllm.v1.worker.utils")],
    ),
    Patch(
        "adapter_read_once",
        Purpose.SPEED,
        "read an adapter's file once, and not again after the check",
        [Replaced(f"{_ADAPTER_READER}:WorkerLoRAManager._load_adapter", "= self._load_adapter(")],
    ),
    Patch(
        "spare_places",
        Purpose.SPEED,
        "let a small job start at once beside a large one",
        [
            Read(f"{_SCHEDULER}:Scheduler.max_num_active_reqs", ">= self.max_num_active_reqs"),
            Read(f"{_SCHEDULER}:Scheduler.waiting"),
            Read(f"{_SCHEDULER}:Scheduler.running"),
        ],
    ),
    Patch(
        "grammar_threads",
        Purpose.SPEED,
        "compile several jobs' grammars at once on a host with few cores",
        [
            Replaced(
                "vllm.v1.structured_output:StructuredOutputManager.executor",
                "self.executor.submit(",
            )
        ],
    ),
]

_ROWS = (
    *_MODEL_ROWS,
    *_LOG_ROWS,
    *_ADAPTER_ROWS,
    *_ENGINE_ROWS,
    *_PROMPT_ROWS,
    *_ROUTE_ROWS,
    *_MEDIA_ROWS,
    *_SPEED_ROWS,
)
PATCHES = {patch.id: patch for patch in _ROWS}
