import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from testbed.harness import Endpoint, wait_for
from testbed.scripted_worker import COMMAND
from vllm_worker.emulator import webhooks


@pytest.mark.parametrize(("statuses", "calls"), [([200], 1), ([500, 200], 2), ([500] * 9, 3)])
def test_a_webhook_gets_the_jobs_status_with_two_retries(monkeypatch, statuses, calls):
    received = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(statuses[len(received) - 1])
            self.end_headers()

    monkeypatch.setattr(webhooks, "PAUSE_SECONDS", 0.01)
    with HTTPServer(("127.0.0.1", 0), Hook) as server, Endpoint(command=COMMAND) as endpoint:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        job = {"input": {"outputs": [1]}, "webhook": f"http://127.0.0.1:{server.server_port}/"}
        status = endpoint.wait(endpoint.runpod_client().run(job).job_id)
        wait_for(lambda: received and not endpoint.local.queue.webhooks._tasks)
        assert received == [status | job] * calls
        assert endpoint.http.post("/run", json=job | {"webhook": "ftp://a"}).status_code == 400
        server.shutdown()
