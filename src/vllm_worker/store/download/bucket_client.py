"""Creates a boto3 client for S3 or TOS from the owner's variables."""

from typing import Any

import boto3
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError

from vllm_worker.codes import Code
from vllm_worker.errors import Blame, WorkerError
from vllm_worker.store.download.source import Access

VARIABLES = {
    "s3": ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL", "AWS_REGION"),
    "tos": ("TOS_ACCESS_KEY", "TOS_SECRET_KEY", "TOS_ENDPOINT", "TOS_REGION"),
}


def make_client(scheme: str, access: Access, read_timeout: float = 30) -> Any:
    key, secret, endpoint, region = (
        access.variables.get(name) or None for name in VARIABLES[scheme]
    )
    options: dict[str, object] = {"signature_version": "s3v4"}
    try:
        if scheme == "tos":
            if not endpoint or bool(key) != bool(secret):
                raise ValueError("tos:// needs TOS_ENDPOINT, and both keys or neither")
            session = boto3.Session(aws_access_key_id=key, aws_secret_access_key=secret)
            endpoint = endpoint if "://" in endpoint else f"https://{endpoint}"
            options["s3"] = {"addressing_style": "virtual"}
            signed = bool(key)
        else:
            # boto3 reads the keys and the endpoint itself, along with roles and profiles.
            session, endpoint = boto3.Session(), None
            signed = session.get_credentials() is not None
        if not signed:
            options["signature_version"] = UNSIGNED
        config = Config(
            connect_timeout=10,
            read_timeout=read_timeout,
            retries={"total_max_attempts": 1},
            max_pool_connections=2 * access.threads,
            **options,
        )
        return session.client("s3", endpoint_url=endpoint, region_name=region, config=config)
    except (BotoCoreError, ValueError) as error:
        hint = f"Check {', '.join(VARIABLES[scheme])}."
        raise WorkerError(
            Code.BUCKET_SETTINGS_INVALID, f"{error}.", hint, Blame.DEPLOYMENT
        ) from error
