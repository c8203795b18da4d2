import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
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
from vllm_worker.engine.device import Device
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.startup.cache_choice import choose_cache
from vllm_worker.store import Access, Bucket
from vllm_worker.store.cache import partial
from vllm_worker.store.download import bucket
from vllm_worker.store.download.download import Download
from vllm_worker.store.download.source import BadDownload, Progress, matches
from vllm_worker.store.listing import RemoteFile


def source_of(prefix):
    return bucket.BucketSource(Bucket("s3", BUCKET, prefix), Access(variables=os.environ))


def download(source, file, folder):
    part = partial.Partial(folder, file, resume=False)
    with ThreadPoolExecutor(4) as connections, contextlib.closing(part):
        found = Download(source, file, "", part, Progress()).run(connections, lambda: None)
    source.vouch(file, "", found)
    return part.path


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
    monkeypatch.setattr(partial, "PIECE", 3 * 2**20)
    content = safetensors(size=17 * 2**20)
    local = write(machine.root / "up", {"large": content}) / "large"
    s3.upload(f"large-{multipart}", {"large": local if multipart else content})
    source = source_of(f"large-{multipart}")
    file = source.list("main").files["large"]
    assert ("-" in file.digest) == multipart
    target = download(source, file, machine.root)
    assert target.read_bytes() == content
    assert matches(source, file, target)

    read_range = source.read
    monkeypatch.setattr(source, "read", lambda *span: (c[::-1] for c in read_range(*span)))
    with pytest.raises(BadDownload):
        download(source, file, machine.root)
    target.write_bytes(content[::-1])
    assert matches(source, file, target) is False


def test_an_object_replaced_during_the_fetch_is_noticed(machine, s3):
    s3.upload("replaced", {"a": b"new"})
    with pytest.raises(WorkerError, match="bucket_changed"):
        download(source_of("replaced"), RemoteFile("a", 3, f'"{"0" * 32}"', "etag"), machine.root)


def test_runpods_oddities_are_ridden_out(machine, hub, monkeypatch):
    monkeypatch.setattr(bucket, "_SAME_PAGE_PAUSE", 0)
    files = tiny_model()
    entries = [
        f"<Contents><Key>m/{n}</Key><Size>{len(c)}</Size></Contents>" for n, c in files.items()
    ]
    more = "<IsTruncated>true</IsTruncated><NextContinuationToken>t</NextContinuationToken>"
    pages, denied = [entries[0] + more, more, more, "".join(entries[1:])], set()

    def answer(request):
        name = urlsplit(request.path).path.partition("/m/")[2]
        if name not in denied:
            denied.add(name)
            return request.reply(403, b"<Error><Code>AccessDenied</Code></Error>")
        if name:
            return request.reply(206, files[name])
        return request.reply(200, f"<ListBucketResult>{pages.pop(0)}</ListBucketResult>".encode())

    hub.intercept = answer
    os.environ["TOS_ENDPOINT"] = hub.url
    assert read(machine.resolve(MODEL_NAME=f"tos://{BUCKET}/m").flags["model"]) == files

    monkeypatch.setattr(bucket, "LISTING_SECONDS", 0.2)
    pages += [more] * 10**5
    assert "never ends" in machine.refusal(MODEL_NAME=f"tos://{BUCKET}/endless").message


def test_a_listing_may_take_minutes(machine, hub, monkeypatch):
    clients, make = [], bucket.make_client
    monkeypatch.setattr(bucket, "make_client", lambda *a, **k: clients.append(k) or make(*a, **k))
    os.environ["TOS_ENDPOINT"] = hub.url
    hub.intercept = lambda request: request.reply(200, b"<ListBucketResult></ListBucketResult>")
    machine.refusal(MODEL_NAME=f"tos://{BUCKET}/m")
    assert clients[-1]["read_timeout"] >= 300


def test_a_start_up_cache_travels_through_a_bucket_and_a_damaged_one_is_dropped(machine, s3):
    def container(name):
        settings = machine.settings(STARTUP_CACHE_HOME=f"s3://{BUCKET}/caches/", BASE_PATH="/none")
        cache = choose_cache(settings, machine.facts, Device(is_cpu=True))
        return replace(cache, local_root=machine.root / name)

    assert container("a").restore("model") == "miss"
    write(container("a").folder, {"vllm/graph": b"compiled"})
    assert container("a").publish("model", frozenset())
    assert container("b").restore("model") == "hit"
    assert read(container("b").folder / "vllm") == {"graph": b"compiled"}
    assert not container("b").publish("model", container("b").listing())
    [stored] = s3.client.list_objects_v2(Bucket=BUCKET, Prefix="caches/v1/")["Contents"]
    s3.client.put_object(Bucket=BUCKET, Key=stored["Key"], Body=b"not gzip")
    assert [container(name).restore("model") for name in "cd"] == ["damaged", "miss"]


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
