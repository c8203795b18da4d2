import contextlib
import hashlib
import io
import os
import shutil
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
from testbed.sources import BUCKET, zero_some
from vllm_worker.cli import main
from vllm_worker.engine.device import Device
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.startup.compile_cache.choice import choose_cache
from vllm_worker.store import Access, Bucket
from vllm_worker.store.cache import partial
from vllm_worker.store.cache.destination import FolderDestination
from vllm_worker.store.download import bucket, etags
from vllm_worker.store.download.download import Download
from vllm_worker.store.download.source import BadDownload, Progress, matches
from vllm_worker.store.download.transfer import Transfer
from vllm_worker.store.listing import RemoteFile

pytestmark = pytest.mark.usefixtures("shared_boto3_loader")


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
    with pytest.raises(WorkerError, match="download_corrupt"):
        download(source, file, machine.root)
    target.write_bytes(content[::-1])
    assert matches(source_of(f"large-{multipart}"), file, target) is False


def md5_of_parts(content, sizes):
    stream = io.BytesIO(content)
    parts = [hashlib.md5(stream.read(size)).digest() for size in sizes]
    return f"{hashlib.md5(b''.join(parts)).hexdigest()}-{len(sizes)}"


def serve_bucket(hub, files, etags, headers=(), parts=None):
    """As S3 answers. `parts` has the sizes that a server which knows part numbers would give."""
    etags = {name: hashlib.md5(content).hexdigest() for name, content in files.items()} | etags
    entries = "".join(
        f'<Contents><Key>m/{n}</Key><Size>{len(c)}</Size><ETag>"{etags[n]}"</ETag></Contents>'
        for n, c in files.items()
    )

    def answer(request):
        url = urlsplit(request.path)
        if not (name := url.path.partition("/m/")[2]):
            return request.reply(200, f"<ListBucketResult>{entries}</ListBucketResult>".encode())
        said = dict(headers) if name == SHARDS[0] else {}
        if parts and url.query.startswith("partNumber="):
            size = parts[int(url.query.partition("=")[2]) - 1]
            return request.reply(206, b"", size, x_amz_mp_parts_count=str(len(parts)), **said)
        first, _, last = request.headers.get("Range", "bytes=0-")[6:].partition("-")
        return request.reply(206, files[name][int(first) : int(last) + 1 if last else None], **said)

    hub.intercept = answer
    os.environ.update(AWS_ENDPOINT_URL=hub.url, AWS_ACCESS_KEY_ID="a", AWS_SECRET_ACCESS_KEY="b")


def downloads(hub, name):
    return sum(line.startswith("GET") and line.endswith(f"/{name}") for line in hub.requests)


@pytest.mark.parametrize("name", [SHARDS[0], "config.json"])
@pytest.mark.parametrize("headers", [{}, {"x_amz_server_side_encryption": "AES256"}])
def test_an_object_that_fails_its_md5_twice_alike_is_refused(machine, hub, name, headers):
    serve_bucket(hub, tiny_model(), {name: "0" * 32}, headers)
    error = machine.refusal(MODEL_NAME=f"s3://{BUCKET}/m")
    assert (error.code, error.blame) == ("download_corrupt", Blame.DEPLOYMENT)
    assert name in error.message
    assert downloads(hub, name) == 2
    assert tiny_model()[name] not in read(machine.volume).values()


@pytest.mark.parametrize(
    ("etag", "headers"),
    [
        ("0" * 32, {"x_amz_server_side_encryption": "aws:kms"}),
        ("0" * 32, {"x_amz_server_side_encryption": "aws:kms:dsse"}),
        ("0" * 32, {"x_amz_server_side_encryption_customer_algorithm": "AES256"}),
        ("0" * 32, {"x_amz_storage_class": "EXPRESS_ONEZONE"}),
        ("0" * 32, {"x_tos_object_type": "Appendable"}),
        ("0x8DC0FFEE", {}),
    ],
)
def test_an_etag_that_is_known_to_be_no_md5_excuses_that_object_alone(machine, hub, etag, headers):
    serve_bucket(hub, tiny_model(), {SHARDS[0]: etag, SHARDS[1]: "1" * 32}, headers)
    assert SHARDS[1] in machine.refusal(MODEL_NAME=f"s3://{BUCKET}/m").message
    shutil.rmtree(machine.volume)
    hub.requests.clear()
    serve_bucket(hub, tiny_model(), {SHARDS[0]: etag}, headers)
    for _ in range(2):
        assert read(machine.resolve(MODEL_NAME=f"s3://{BUCKET}/m").flags["model"]) == tiny_model()
    assert downloads(hub, SHARDS[0]) == 1


@pytest.mark.parametrize(
    ("sizes", "is_told", "is_damaged", "is_refused"),
    [
        ([2000, 2000, 1000], True, False, False),
        ([2000, 2000, 1000], True, True, True),
        ([2000, 1500, 1500], True, False, False),
        ([1700, 1700, 1600], False, False, False),
    ],
)
def test_an_upload_in_parts_is_refused_only_if_its_parts_are_known(
    machine, hub, monkeypatch, sizes, is_told, is_damaged, is_refused
):
    monkeypatch.setattr(etags, "_USUAL_PART_SIZES", [2000])
    content = bytes(range(250)) * 20
    stored = {"a.bin": content[::-1] if is_damaged else content}
    serve_bucket(hub, stored, {"a.bin": md5_of_parts(content, sizes)}, (), is_told and sizes)
    source = source_of("m")
    transfer = Transfer(source, "m", "", Access())
    with pytest.raises(WorkerError, match="damaged") if is_refused else contextlib.nullcontext():
        transfer.run([*source.list("main").files.values()], FolderDestination(machine.root / "m"))
    assert (machine.root / "m/a.bin").exists() != is_refused


def test_a_part_size_that_fits_one_object_convicts_another(machine, hub, monkeypatch):
    monkeypatch.setattr(etags, "_USUAL_PART_SIZES", [2000])
    content = bytes(range(250)) * 20
    etag = md5_of_parts(content, [2000, 2000, 1000])
    serve_bucket(hub, {"a.bin": content, "b.bin": content[::-1]}, {"a.bin": etag, "b.bin": etag})
    source = source_of("m")
    transfer = Transfer(source, "m", "", Access(threads=1))
    with pytest.raises(WorkerError, match=r"b\.bin .* is damaged"):
        transfer.run([*source.list("main").files.values()], FolderDestination(machine.root / "m"))


def test_a_directory_buckets_etags_are_no_checksums():
    file = RemoteFile("config.json", 2, f'"{"0" * 32}"', "etag")
    assert etags.Etags(Bucket("s3", "models--use1-az4--x-s3", ""), dict).checksum(file) is None


@pytest.mark.parametrize("shard_size", [4096, 9 * 2**20])
def test_a_cached_object_whose_bytes_changed_is_fetched_again(machine, s3, shard_size):
    files = tiny_model(shard_size=shard_size)
    local = write(machine.root / "up", files)
    s3.upload(f"rotting-{shard_size}", {name: local / name for name in files})
    uri = f"s3://{BUCKET}/rotting-{shard_size}"
    zero_some(machine.resolve(MODEL_NAME=uri).weight_files[0])
    assert read(machine.resolve(MODEL_NAME=uri).flags["model"]) == files
    assert main(["fetch", uri, "--local-dir", str(machine.root), "--model-name", "m"]) == 0
    assert machine.resolve(MODEL_NAME=machine.root / "m").weight_files
    zero_some(machine.root / "m" / SHARDS[1])
    assert SHARDS[1] in machine.refusal(MODEL_NAME=machine.root / "m").message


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
