# A tag of vLLM's official image.
ARG VLLM_VERSION=v0.32.0
FROM vllm/vllm-openai:${VLLM_VERSION}

# The path of a model under this folder is part of vLLM's compile-cache key, so it is fixed.
ENV LOCAL_CACHE_DIR=/var/cache/vllm-worker \
    PYTHONUNBUFFERED=1
WORKDIR /opt/vllm-worker/source

ARG WITH_RAY=false
COPY src/vllm_worker/image/steps.py src/vllm_worker/image/requirements-image.txt first/
RUN python3 first/steps.py dependencies --with-ray "${WITH_RAY}"

COPY LICENSE pyproject.toml test_input.json ./
COPY src src
RUN python3 first/steps.py worker

ARG MODEL_NAME=""
ARG MODEL_REVISION=""
ARG TOKENIZER_NAME=""
ARG TOKENIZER_REVISION=""
ARG QUANTIZATION=""
ARG TRUST_REMOTE_CODE=""
ARG BASE_PATH=/runpod-volume
ENV MODEL_NAME=${MODEL_NAME} \
    MODEL_REVISION=${MODEL_REVISION} \
    TOKENIZER_NAME=${TOKENIZER_NAME} \
    TOKENIZER_REVISION=${TOKENIZER_REVISION} \
    QUANTIZATION=${QUANTIZATION} \
    TRUST_REMOTE_CODE=${TRUST_REMOTE_CODE} \
    BASE_PATH=${BASE_PATH}
# The model goes outside BASE_PATH, where no mounted volume can hide it.
RUN --mount=type=secret,id=HF_TOKEN python3 -m vllm_worker.image.steps bake

# Last, so that an edit of the handler does not fetch the model again.
COPY handler.py ./
ENV HANDLER_FILE=/opt/vllm-worker/source/handler.py

# The base image's entrypoint would turn a start command into arguments of `vllm serve`.
ENTRYPOINT []
CMD ["vllm-worker", "run"]
