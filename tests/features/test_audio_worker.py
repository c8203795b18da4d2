"""whisper-tiny on speech that is synthesised here."""

import base64
import functools
import io
import threading
import time
import wave
from http.server import HTTPServer, SimpleHTTPRequestHandler

import httpx
import pytest
import soundfile

from testbed.harness import Endpoint, error_of
from testbed.heavy_jobs import silence
from tests.features.support import checked, output_of, printed_by, streamed

pytestmark = pytest.mark.engine

WHISPER = "openai/whisper-tiny"
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
TRANSCRIBE = "/v1/audio/transcriptions"


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice

    files = [hf_hub_download("rhasspy/piper-voices", VOICE + end) for end in ("", ".json")]
    with wave.open(spoken := io.BytesIO(), "wb") as file:
        PiperVoice.load(*files).synthesize_wav("The weather is very nice today.", file)
    spoken.seek(0)
    samples, rate = soundfile.read(spoken)
    folder = tmp_path_factory.mktemp("clips")
    for kind in ("wav", "flac", "mp3", "ogg"):
        soundfile.write(folder / f"speech.{kind}", samples, rate)
    return folder


@pytest.fixture(scope="module")
def worker(clips):
    variables = {"MAX_MODEL_LEN": None, "ALLOWED_LOCAL_MEDIA_PATH": str(clips)}
    variables["MAX_JOB_PIXELS"] = "400000"  # less than two clips' tensors
    with Endpoint(MODEL_NAME=WHISPER, **variables) as running:
        yield running.wait_ready()


def job(file, route=TRANSCRIBE, **fields):
    return {"route": route, "body": {"file": file, "language": "en", **fields}}


def encoded(clips, kind="wav"):
    return base64.b64encode((clips / f"speech.{kind}").read_bytes()).decode()


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "ogg"])
def test_each_format_is_transcribed(worker, clips, kind):
    assert "weather" in output_of(worker, job(encoded(clips, kind)))["text"]


def test_the_file_may_be_a_url_or_base64_in_lines(worker, clips):
    in_lines = base64.encodebytes((clips / "speech.ogg").read_bytes()).decode()
    data_url = f"data:audio/wav;base64,{encoded(clips)}"
    for file in (in_lines, data_url, (clips / "speech.flac").as_uri()):
        assert "weather" in output_of(worker, job(file))["text"]


def test_a_translation_streams(worker, clips):
    events = "".join(streamed(worker, job(encoded(clips), "/v1/audio/translations", stream=True)))
    assert "weather" in events
    assert events.endswith("data: [DONE]\n\n")


def test_the_openai_client_uploads_a_file(worker, clips):
    audio, request = worker.openai_client().audio, {"model": WHISPER, "file": clips / "speech.mp3"}
    assert "weather" in audio.transcriptions.create(**request).text
    assert "weather" in audio.translations.create(**request).text
    chunks = audio.transcriptions.create(**request, stream=True)
    assert "weather" in "".join(chunk.choices[0]["delta"]["content"] for chunk in chunks)


def test_a_url_is_under_the_media_guard(worker, clips):
    serve = functools.partial(SimpleHTTPRequestHandler, directory=clips)
    with HTTPServer(("127.0.0.1", 0), serve) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/speech.wav"
        assert httpx.get(url, trust_env=False).status_code == 200
        error = error_of(worker.runsync(job(url)))
        server.shutdown()
    assert error["code"] == "media_refused"


@pytest.mark.parametrize(
    ("file", "code"),
    [
        (None, "invalid_request"),
        ("speech.wav", "media_unreadable"),
        (base64.b64encode(b"no audio at all").decode(), "media_unreadable"),
        ("file:///nonexistent/speech.wav", "media_refused"),
    ],
)
def test_a_bad_file_is_named(worker, file, code):
    error = error_of(worker.runsync(job(file)))
    assert (error["code"], error["retryable"]) == (code, False), error


def test_audio_past_the_limit_of_length_is_refused(worker):
    soundfile.write(silence := io.BytesIO(), [0.0] * 601 * 1000, 1000, format="flac")
    error = error_of(worker.runsync(job(base64.b64encode(silence.getvalue()).decode())))
    assert (error["code"], "600" in error["message"]) == ("limit_exceeded", True)


def test_a_batch_of_more_sound_than_a_job_may_hold_is_served_a_few_clips_at_a_time(worker):
    job_id = worker.run({"batch": [silence(1, variant) for variant in range(6)]})
    most = 0
    while not worker.local.queue.jobs[job_id].is_final:
        load = worker.worker_status()["load"]
        most = max(most, load["running"] + load["waiting"])
        time.sleep(0.05)
    [output] = worker.wait(job_id)["output"]
    assert (len(output["results"]), output["failed"]) == (6, 0)
    assert most <= 4


def test_the_example_and_check(worker, clips):
    assert "weather" in printed_by(worker, "examples/audio.py", clips / "speech.mp3")
    assert f"whole job:    {TRANSCRIBE}" in checked(worker)
