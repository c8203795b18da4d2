"""The connector through which vLLM fetches and decodes media, put in its registry of connectors."""

import functools

from vllm import envs
from vllm.multimodal import media

from vllm_worker.engine.call import current_call
from vllm_worker.engine.front.media import Decoder, MediaBudget
from vllm_worker.engine.front.refusals import refusing
from vllm_worker.engine.patches.missing_names import require
from vllm_worker.engine.patches.replacing import replace
from vllm_worker.engine.patches.rows import Feature


class _BudgetedConnector(media.MediaConnector):  # type: ignore[misc]
    budget: MediaBudget

    def load_from_url(self, url: str, media_io: Decoder, **options: object) -> object:
        """The routes for embeddings and scores call this one, in a thread."""
        _require_guards(url)
        load = functools.partial(super().load_from_url, url, **options)
        call = current_call.get()
        return self.budget.load_in_thread(call, load, media_io) if call else load(media_io)

    async def load_from_url_async(self, url: str, media_io: Decoder, **options: object) -> object:
        load = functools.partial(super().load_from_url_async, url, **options)
        call = current_call.get()
        with refusing():
            _require_guards(url)
            return await (self.budget.load(call, load, media_io) if call else load(media_io))


def register_connector(budget: MediaBudget) -> None:
    """Extends the connector that VLLM_MEDIA_CONNECTOR names, which may be one of the owner's."""
    replace("media_connector")
    registry, name = media.MEDIA_CONNECTOR_REGISTRY, envs.VLLM_MEDIA_CONNECTOR
    base = registry.name2class.get(name)
    if base is None:
        return  # vLLM then fails every request with media
    bases = (base,) if issubclass(base, _BudgetedConnector) else (_BudgetedConnector, base)
    registry.register(name)(type(base.__name__, bases, {"budget": budget}))


def new_connector(**options: object) -> _BudgetedConnector:
    connector: _BudgetedConnector
    connector = media.MEDIA_CONNECTOR_REGISTRY.load(envs.VLLM_MEDIA_CONNECTOR, **options)
    return connector


def _require_guards(url: str) -> None:
    require(Feature.MEDIA)
    if not url[:5].lower().startswith(("data:", "file:")):
        require(Feature.MEDIA_URLS)
