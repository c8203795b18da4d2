import os
from urllib.parse import urlsplit

import pytest

from testbed.made_up_models import (
    SHARDS,
    custom_model,
    read,
    safetensors,
    tiny_model,
    without,
    write,
)
from testbed.sources import BUCKET
from vllm_worker.cli import main
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.store import Access, Bucket
from vllm_worker.store.download import bucket
from vllm_worker.store.download.source import BadDownload, Progress
from vllm_worker.store.listing import RemoteFile


@pytest.mark.parametrize("scheme", ["s3", "tos"])
def test_a_bucket_is_fetched_once_and_then_served_from_disk(machine, s3, hub, scheme):
    files = tiny_model() | {"1_Pooling/config.json": b"{}", "__init__.py": b""}
    s3.upload("plain", files)
    s3.upload("plain-v2", {"neighbour.json": b"{}"})
    uri = f"{scheme}://{BUCKET}/plain/"
    assert read(machine.resolve(MODEL_NAME=uri).flags["model"]) == files
    os.environ.update(AWS_ENDPOINT_URL=hub.url, TOS_ENDPOINT=hub.url)
    assert read(machine.resolve(MODEL_NAME=uri).flags["model"]) == files
    assert hub.requests == []


def test_a_changed_bucket_is_never_mixed_with_its_old_content(machine, s3):
    s3.upload("changing", tiny_model())
    uri = f"s3://{BUCKET}/changing"
    machine.resolve(MODEL_NAME=uri).weight_files[0].resolve().unlink()
    s3.upload("changing", tiny_model(1))
    assert read(machine.resolve(MODEL_NAME=uri).flags["model"]) == tiny_model(1)


@pytest.mark.parametrize("multipart", [True, False])
def test_a_large_object_is_fetched_in_ranges_and_its_checksum_checked(
    machine, s3, monkeypatch, multipart
):
    monkeypatch.setattr(bucket, "_RANGE_SIZE", 2**22)
    content = safetensors(size=17 * 2**20)
    local = write(machine.root / "up", {"large": content}) / "large"
    s3.upload(f"large-{multipart}", {"large": local if multipart else content})
    source = bucket.BucketSource(
        Bucket("s3", BUCKET, f"large-{multipart}"), Access(variables=os.environ)
    )
    file, target = source.list("main").files["large"], machine.root / "down"
    assert ("-" in file.digest) == multipart
    source.download(file, "", target, Progress())
    assert target.read_bytes() == content
    assert source.matches(file, target)

    read_range = source._read
    monkeypatch.setattr(source, "_read", lambda *span: (c[::-1] for c in read_range(*span)))
    with pytest.raises(BadDownload):
        source.download(file, "", target, Progress())
    assert source.matches(file, target) is False


def test_an_object_replaced_during_the_fetch_is_noticed(machine, s3):
    s3.upload("replaced", {"a": b"new"})
    source = bucket.BucketSource(Bucket("s3", BUCKET, "replaced"), Access(variables=os.environ))
    with pytest.raises(WorkerError, match="bucket_changed"):
        source.download(
            RemoteFile("a", 3, f'"{"0" * 32}"', "etag"), "", machine.root / "a", Progress()
        )


def test_no_key_escapes_the_target(machine, hub, caplog):
    keys = ["m/../../escape.py", "m//tmp/escape.py", "m/a\\..\\escape.py", "m/sub/", "m/sub/ok.py"]
    entries = "".join(
        f"<Contents><Key>{k}</Key><Size>1</Size><ETag>e</ETag></Contents>" for k in keys
    )
    # SeaweedFS refuses to store such keys. S3 does not.
    hub.intercept = lambda r: r.reply(
        200, f"<ListBucketResult>{entries}</ListBucketResult>".encode()
    )
    os.environ["TOS_ENDPOINT"] = hub.url
    listing = bucket.BucketSource(Bucket("tos", BUCKET, "m"), Access(variables=os.environ)).list(
        "main"
    )
    assert list(listing.files) == ["sub/ok.py"]


def test_tos_is_addressed_by_virtual_host_and_signature_v4(machine):
    os.environ.update(TOS_ENDPOINT="tos.invalid", TOS_ACCESS_KEY="a", TOS_SECRET_KEY="b")
    client = bucket.make_client("tos", Access(variables=os.environ))
    url = urlsplit(client.generate_presigned_url("get_object", {"Bucket": BUCKET, "Key": "k"}))
    assert (url.netloc, url.path) == (f"{BUCKET}.tos.invalid", "/k")
    assert "AWS4-HMAC-SHA256" in url.query


def test_each_refusal_has_its_own_error(machine, s3, hub):
    errors = [machine.refusal(MODEL_NAME=uri) for uri in (f"s3://{BUCKET}/none", "s3://absent/m")]
    hub.intercept = lambda request: request.reply(503)
    for change in ({"TOS_SECRET_KEY": "wrong"}, {"TOS_ENDPOINT": hub.url}, {"TOS_ENDPOINT": ""}):
        os.environ.update(change)
        errors.append(machine.refusal(MODEL_NAME=f"tos://{BUCKET}/none"))
    assert [(error.code, error.blame) for error in errors] == [
        ("model_not_found", Blame.DEPLOYMENT),
        ("model_not_found", Blame.DEPLOYMENT),
        ("bucket_denied", Blame.DEPLOYMENT),
        ("bucket_unreachable", Blame.HOST),
        ("bucket_settings_invalid", Blame.DEPLOYMENT),
    ]


def test_aibrixs_filter_never_drops_a_needed_file(machine, s3):
    s3.upload("org/r1", custom_model() | {"README.md": b"hello", "pytorch_model.bin": b"other"})
    os.environ.update(DOWNLOADER_ALLOW_FILE_SUFFIX="json, safetensors", DOWNLOADER_NUM_THREADS="2")
    write(machine.root / "r1", without(custom_model(), "helper.py"))
    kept = (machine.root / "r1" / SHARDS[0]).stat().st_ino
    uri = f"tos://{BUCKET}/org/r1/"
    assert main(["fetch", "--model-uri", uri, "--local-dir", str(machine.root)]) == 0
    assert read(machine.root / "r1") == custom_model()
    assert (machine.root / "r1" / SHARDS[0]).stat().st_ino == kept
