"""vLLM's own renderer with our checks of a chat around it, and no engine."""

import asyncio
from types import SimpleNamespace

from vllm_worker.engine.call import current_call


class _Call:
    request = SimpleNamespace(body=b"", prompts=1)
    error = None

    def abort(self, error):
        self.error = self.error or error


class ChatFront:
    def __init__(self, folder, **options):
        from vllm.config import ModelConfig, VllmConfig
        from vllm.renderers.registry import renderer_from_config

        from vllm_worker.engine.front.renderer import register_renderers
        from vllm_worker.engine.patches import tokenizer_label
        from vllm_worker.engine.patches.inspection import inspecting_models_cheaply

        tokenizer_label.install()
        register_renderers()
        with inspecting_models_cheaply():
            self.model = ModelConfig(str(folder), dtype="float32", max_model_len=1024, **options)
        self._renderer = renderer_from_config(VllmConfig(self.model))
        self.tokenizer = self._renderer.tokenizer
        self.use(None)

    def use(self, template, *, ends=(), **adapters):
        """Starts afresh, with the owner's template, more eos tokens and adapters' folders."""
        from vllm.lora.request import LoRARequest
        from vllm.renderers.online_renderer import OnlineRenderer

        from vllm_worker.engine.prompts.chats import Chats

        if hasattr(self._renderer, "set_chat_template_config"):  # as in vLLM 0.36
            config = type(self._renderer.chat_template_config)(template)
            self._renderer.set_chat_template_config(config)
            settings, self._defaults = {}, ()
        else:
            settings = {"chat_template": template, "chat_template_content_format": "auto"}
            self._defaults = (template, "auto", {})
        self._online = OnlineRenderer(self.model, self._renderer, request_logger=None, **settings)
        self._adapters = {
            name: LoRARequest(name, number, str(folder))
            for number, (name, folder) in enumerate(adapters.items(), 1)
        }
        fields = {"eos_token_id": self.tokenizer.convert_tokens_to_ids(list(ends))}
        llm = SimpleNamespace(
            renderer=self._renderer,
            model_config=self.model,
            input_processor=SimpleNamespace(generation_config_fields=fields),
        )
        models = SimpleNamespace(lora_requests=self._adapters, is_base_model="base".__eq__)
        self._renderer.chats = Chats(llm, self._online, models)
        return self

    def send(self, messages=None, *, prompt=None, ignore_eos=False, **fields):
        """What the engine would get: the prompt's text, and where a reply would also end."""
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
        from vllm.sampling_params import SamplingParams

        async def run():
            current_call.set(call)
            given = {"prompt_token_ids": self.tokenizer.encode(prompt or "")}
            if messages:
                request = ChatCompletionRequest(messages=messages, **fields)
                _, [given] = await self._online.preprocess_chat(
                    request,
                    request.messages,
                    *self._defaults,
                    tool_dicts=request.tools and [tool.model_dump() for tool in request.tools],
                )
            adapter = self._adapters.get(fields.get("model"))
            params = SamplingParams(ignore_eos=ignore_eos)
            return given, await self._renderer.chats.params_for(call, given, params, adapter)

        call = _Call()
        try:
            given, params = asyncio.run(run())
        except Exception as error:
            raise (call.error or error) from None
        ends = [*self.tokenizer.convert_ids_to_tokens(params.stop_token_ids), *params.stop]
        return SimpleNamespace(text=self.tokenizer.decode(given["prompt_token_ids"]), ends=ends)
