"""One worker on a vision model, with both stream formats changed from their defaults."""

import base64
import io
import json
import socket

import pytest
from PIL import Image

from testbed import heavy_jobs
from testbed.harness import Endpoint, error_of
from tests.features.support import GREEDY, checked, output_of, streamed

pytestmark = pytest.mark.engine

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="module")
def worker():
    with Endpoint(
        MODEL_NAME=VISION_MODEL,
        LIMIT_MM_PER_PROMPT="image=20",
        # One tile a picture, where the default is 17.
        MM_PROCESSOR_KWARGS=json.dumps({"size": {"longest_edge": 512}}),
        NATIVE_STREAM_FORMAT="sse",
        RAW_OPENAI_OUTPUT="0",
    ) as running:
        yield running.wait_ready()


def picture(colour):
    file = io.BytesIO()
    Image.new("RGB", (64, 64), colour).save(file, "PNG")
    return file.getvalue()


def about(url):
    image = {"type": "image_url", "image_url": {"url": url}}
    content = [image, {"type": "text", "text": "What color is this image?"}]
    return {"messages": [{"role": "user", "content": content}], **GREEDY}


def about_colour(colour):
    return about(f"data:image/png;base64,{base64.b64encode(picture(colour)).decode()}")


def text_of(events):
    return "".join(event["choices"][0]["delta"].get("content") or "" for event in events)


@pytest.mark.parametrize("colour", ["red", "blue"])
def test_the_model_sees_the_picture(worker, colour):
    create = worker.openai_client().chat.completions.create
    reply = create(model=VISION_MODEL, **about_colour(colour))
    assert colour in reply.choices[0].message.content.lower()


def seen(worker, job):
    return output_of(worker, job)["choices"][0]["message"]["content"].lower()


def named(job, **changes):
    job["messages"][0]["content"][0] |= {"uuid": "photo-1", **changes}
    return job


def test_a_uuid_opens_no_picture_of_another_caller(worker):
    for colour in ("red", "blue"):
        output = output_of(worker, named(about_colour(colour)))
        assert colour in output["choices"][0]["message"]["content"].lower()
        assert '"uuid" is ignored' in output["warnings"][0]
    job = named(about_colour("red"), image_url=None)
    for shape in (job, {"route": "/tokenize", "body": {"messages": job["messages"]}}):
        error = error_of(worker.runsync(shape))
        assert (error["code"], '"uuid"' in error["message"]) == ("invalid_request", True)


def test_a_refused_job_does_not_spoil_its_picture(worker):
    job = about_colour("green")
    for fault in ({"guided_regex": "("}, {"allowed_token_ids": [10**8]}):
        assert error_of(worker.runsync(job | fault))["code"] == "invalid_request"
    assert "green" in seen(worker, job)


def test_a_native_stream_is_sse_on_request(worker):
    job = about_colour("red")
    *events, done, _ = "".join(streamed(worker, job | {"stream": True})).split("\n\n")
    assert done == "data: [DONE]"
    text = text_of(json.loads(event.removeprefix("data: ")) for event in events)
    assert text == output_of(worker, job)["choices"][0]["message"]["content"]


def test_an_openai_stream_is_lists_of_objects_on_request(worker):
    batches = streamed(worker, {"openai_input": about_colour("red") | {"stream": True}})
    assert "red" in text_of(event for batch in batches for event in batch).lower()


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_private_url_is_refused_without_a_connection(worker, host):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        job = about(f"http://{host}:{listener.getsockname()[1]}/a.png")
        tokenize = {"route": "/tokenize", "body": {"messages": job["messages"]}}
        for shape in (job, tokenize):
            assert error_of(worker.runsync(shape))["code"] == "media_refused"
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_local_file_is_refused(worker, tmp_path):
    (tmp_path / "a.png").write_bytes(picture("red"))
    error = error_of(worker.runsync(about((tmp_path / "a.png").as_uri())))
    assert (error["code"], error["retryable"]) == ("media_refused", False)


def test_a_damaged_picture_fails_its_job(worker):
    error = error_of(worker.runsync(about("data:image/png;base64,AAAA")))
    assert (error["code"], error["retryable"]) == ("media_unreadable", False)
    assert "<_io" not in error["message"]


@pytest.mark.parametrize(
    ("sizes", "variable"),
    [
        ([(10_000, 7001)], "VLLM_MAX_IMAGE_PIXELS"),
        ([(15_000, 15_000)], "VLLM_MAX_IMAGE_PIXELS"),
        ([(10_000, 7000), (10_000, 7000), (10_000, 2001)], "MAX_JOB_PIXELS"),
    ],
)
def test_too_many_pixels_are_refused_before_they_are_decoded(worker, sizes, variable):
    error = error_of(worker.runsync(heavy_jobs.about(*(heavy_jobs.picture(*s) for s in sizes))))
    assert (error["code"], error["retryable"]) == ("limit_exceeded", False)
    assert variable in error["message"]


def test_photos_that_do_not_fit_the_memory_together_take_turns(worker):
    def counting(shade):
        photos = [heavy_jobs.picture(10_000, 7000, shade=shade), heavy_jobs.picture(4000, 3000)]
        return {"route": "/tokenize", "body": {"messages": heavy_jobs.about(*photos)["messages"]}}

    jobs = [worker.run(counting(shade)) for shade in (0, 1)]
    assert [worker.wait(job)["status"] for job in jobs] == ["COMPLETED"] * 2


def test_check_reads_a_native_stream_of_sse(worker):
    assert "tokens/s" in checked(worker)
