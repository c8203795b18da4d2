"""The templates in use: the model's, each adapter's own, and any that jobs may bring."""

import functools
import threading
from pathlib import Path
from typing import TypeVar

from vllm.renderers.hf import HfRenderer
from vllm.renderers.params import ChatParams

from vllm_worker.engine.call import current_call
from vllm_worker.engine.front.protocols import (
    Adapter,
    Llm,
    OnlineRenderer,
    ServedModels,
    TemplateSettings,
)
from vllm_worker.engine.prompts.adapter_template import AdapterTemplate, load_adapter_template
from vllm_worker.engine.prompts.form import Vocabulary, sample_tool
from vllm_worker.engine.prompts.messages import TOOL_NAME
from vllm_worker.engine.prompts.sandbox import Sandbox
from vllm_worker.engine.prompts.template import NotYetKnown, Template
from vllm_worker.engine.prompts.tokenizer_checks import vocabulary_of
from vllm_worker.errors import Blame, WorkerError

T = TypeVar("T")
_MOST_KEPT = 256


class Templates:
    """A template is tried when a job first needs it, so this adds nothing to the start."""

    def __init__(self, llm: Llm, online: OnlineRenderer, models: ServedModels) -> None:
        self._llm, self._renderer, self._models = llm, llm.renderer, models
        # Older releases of vLLM keep these settings on the online renderer.
        self._settings: TemplateSettings = getattr(llm.renderer, "chat_template_config", online)
        self.owners_template = self._settings.chat_template
        # gpt-oss, Mistral's tokenizer and a few others write their prompts in code.
        self._has_template = isinstance(llm.renderer, HfRenderer) and not online.use_harmony
        self._generates = llm.model_config.runner_type == "generate"
        self._sandbox, self._lock = Sandbox(), threading.Lock()
        self._known: dict[object, Template] = {}
        self._of_adapters: dict[object, AdapterTemplate | WorkerError | None] = {}

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        ends = self._llm.input_processor.generation_config_fields.get("eos_token_id")
        return vocabulary_of(self._renderer.tokenizer, ends)

    def find(
        self, adapter: Adapter | None, given: str | None, *, has_tools: bool, may_try: bool
    ) -> Template:
        """`given` is the owner's template or the job's. Without `may_try`, see `NotYetKnown`."""
        own = self._own(adapter, given, may_try=may_try)
        key = (own or given, has_tools)
        template = self._known.get(key)
        if template:
            return template
        if not may_try:
            raise NotYetKnown
        variables = {**(self._settings.default_chat_template_kwargs or {}), "tokenize": False}
        variables["tools"] = [sample_tool(TOOL_NAME)] if has_tools else None
        usual = ChatParams(given, self._settings.chat_template_content_format, variables)
        vocabulary = self.vocabulary if self._has_template and self._generates else None
        template = Template(self._renderer, usual, vocabulary, own)
        call = current_call.get()
        if not (call and call.error):  # after a failed trial, what was learnt is incomplete
            self._keep(self._known, key, template)
        return template

    def may_be_an_adapters(self, adapter: Adapter | None) -> bool:
        if adapter is None or not self._has_template:
            return False
        return self._of_adapters.get(_key(adapter), True) is not None

    def _own(
        self, adapter: Adapter | None, given: str | None, *, may_try: bool
    ) -> AdapterTemplate | None:
        if adapter is None or not self._has_template or given != self.owners_template:
            return None
        try:
            own = self._of_adapters[_key(adapter)]
        except KeyError:
            if not may_try:
                raise NotYetKnown from None
            own = self._load(adapter)
            self._keep(self._of_adapters, _key(adapter), own)
        if isinstance(own, WorkerError):
            raise own.copy(blame=Blame.REQUEST)
        return own

    def _load(self, adapter: Adapter) -> AdapterTemplate | WorkerError | None:
        if self.owners_template and self._models.is_base_model(adapter.lora_name):
            return None  # this adapter is the model, for which the owner has set a template
        try:
            return load_adapter_template(
                adapter.lora_name,
                Path(adapter.lora_path),
                self._renderer.tokenizer,
                self.vocabulary,
                self._sandbox,
                is_multimodal=self._llm.model_config.is_multimodal_model,
            )
        except WorkerError as error:
            if error.blame is Blame.HOST:
                raise
            return error

    def _keep(self, kept: dict[object, T], key: object, value: T) -> None:
        with self._lock:
            if len(kept) >= _MOST_KEPT:
                del kept[next(iter(kept))]
            kept[key] = value


def _key(adapter: Adapter) -> object:
    return adapter.lora_int_id, adapter.lora_path
