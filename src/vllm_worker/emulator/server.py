"""The emulator's HTTP server, which connects the job queue to clients and workers."""

from aiohttp import web
from aiohttp.typedefs import Handler

from vllm_worker.codes import Code
from vllm_worker.emulator import bodies
from vllm_worker.emulator.client_api import ClientApi
from vllm_worker.emulator.gateway import Gateway
from vllm_worker.emulator.queue import JobQueue
from vllm_worker.emulator.worker_api import WorkerApi
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.privacy.web_pages import has_foreign_host, is_from_foreign_page

# The emulator checks no API key, so it listens only on loopback.
HOST = "127.0.0.1"


@web.middleware
async def _keep_out_web_pages(request: web.Request, handler: Handler) -> web.StreamResponse:
    headers = {name.lower(): value for name, value in request.headers.items()}
    if has_foreign_host(headers) or is_from_foreign_page(headers):
        message = "the local endpoint answers only to localhost, and to no other site's web page"
        raise bodies.refusal(message, web.HTTPForbidden)
    return await handler(request)


class LocalEndpoint:
    def __init__(self) -> None:
        self.queue = JobQueue()
        self.worker_api = WorkerApi(self.queue)
        self.origin = ""
        app = web.Application(middlewares=[_keep_out_web_pages])
        for api in (ClientApi(self.queue), Gateway(self.queue), self.worker_api):
            app.add_routes(api.routes("/v2/{endpoint}"))
        # With handler_cancellation, a worker that hung up during a long poll is not given a job.
        self._runner = web.AppRunner(
            app,
            access_log=None,
            handler_cancellation=True,
            shutdown_timeout=0.05,
            # The SDK's heartbeat lists every running job in its URL.
            max_line_size=2**20,
        )

    @property
    def url(self) -> str:
        return f"{self.origin}/v2/local"

    async def start(self, port: int = 0) -> None:
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, HOST, port, backlog=1024).start()
        except OSError as error:
            await self._runner.cleanup()
            raise WorkerError(
                Code.PORT_UNAVAILABLE,
                f"Cannot listen on {HOST}:{port}: {error.strerror}.",
                "Stop what is using the port, or pass another with --port.",
                Blame.HOST,
            ) from error
        self.origin = f"http://{HOST}:{self._runner.addresses[0][1]}"

    async def close(self) -> None:
        await self._runner.cleanup()
        await self.queue.webhooks.close()

    def worker_variables(self, worker_id: str) -> dict[str, str]:
        """Returns the variables that RunPod sets in a worker. The SDK fills in the `$` names."""
        # The SDK appends parameters with "&", so each URL needs a query to begin with.
        query = "?gpu=local"
        return {
            "RUNPOD_POD_ID": worker_id,
            "RUNPOD_ENDPOINT_ID": "local",
            "RUNPOD_AI_API_KEY": "local",
            "RUNPOD_WEBHOOK_GET_JOB": f"{self.url}/job-take/$ID{query}",
            "RUNPOD_WEBHOOK_POST_STREAM": f"{self.url}/job-stream/$RUNPOD_POD_ID/$ID{query}",
            "RUNPOD_WEBHOOK_POST_OUTPUT": f"{self.url}/job-done/$RUNPOD_POD_ID/$ID{query}",
            "RUNPOD_WEBHOOK_PING": f"{self.url}/ping/$RUNPOD_POD_ID{query}",
        }
