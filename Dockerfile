# docker build --target slim        the operator and the routers: no torch
# docker build --target worker      GPU workers, with their kernels compiled ahead
# docker build --target worker-cpu  workers for clusters without a GPU
#
# The operator relies on the user 65532, and on /opt/tandem/kernels being writable in worker images.

FROM python:3.12-slim-bookworm AS wheel
WORKDIR /src
COPY pyproject.toml README.md ./
COPY engine/tandem engine/tandem
COPY kernels/tandem_kernels kernels/tandem_kernels
COPY operator/tandem_operator operator/tandem_operator
RUN pip wheel --no-deps --wheel-dir /wheel .


FROM python:3.12-slim-bookworm AS slim
RUN useradd --uid 65532 --user-group --create-home tandem
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir "$(echo /wheel/*.whl)[operator]"
USER 65532:65532
ENTRYPOINT ["tandem"]


FROM python:3.12-slim-bookworm AS worker-cpu
# Mooncake links against these even when it uses TCP.
RUN apt-get update \
    && apt-get install -y --no-install-recommends libcurl4 libibverbs1 libnuma1 \
    && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 65532 --user-group --create-home tandem && install -d -m 777 /opt/tandem/kernels
RUN pip install --no-cache-dir --index-url https://download.pytorch.org/whl/cpu "torch==2.13.*"
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir "$(echo /wheel/*.whl)[cpu]"
USER 65532:65532
ENTRYPOINT ["tandem"]


# nvcc and gcc stay in the image: a kernel that was not built ahead is compiled when a worker first needs it.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04 AS worker
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        ca-certificates ibverbs-providers libcurl4t64 libibverbs1 libnuma1 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 65532 --user-group --create-home tandem && install -d -m 777 /opt/tandem/kernels
RUN python3 -m venv /opt/tandem/venv
ENV PATH=/opt/tandem/venv/bin:$PATH
# This torch is built for CUDA 13, as the base image and Mooncake's wheel are.
# DeepEP takes TORCH=2.13 and EXTRAS=gpu,deepep.
ARG TORCH=2.11
ARG EXTRAS=gpu
RUN pip install --no-cache-dir "torch==${TORCH}.*"
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir "$(echo /wheel/*.whl)[${EXTRAS}]"
USER 65532:65532
ARG CUDA_ARCH=9.0a
# The umask keeps the cache writable for a pod that runs as another user.
RUN umask 0 && tandem warmup --arch "$CUDA_ARCH" --kernel-cache /opt/tandem/kernels
ENTRYPOINT ["tandem"]
