# collbench with NCCL, NVRTC and the RDMA libraries. configs/kubernetes-job.yaml runs it.
#
#   docker build -t collbench .    # add --build-arg CUDA=12 for a driver older than 580
#   docker run --gpus all collbench collbench doctor

FROM docker.io/mambaorg/micromamba:2 AS build
USER root
WORKDIR /source
COPY . .
RUN scripts/build-release "$(uname -m)"

FROM docker.io/library/python:3.12-slim-bookworm
ARG CUDA=13
RUN apt-get update \
    && apt-get install -y --no-install-recommends ibverbs-providers libibverbs1 \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=type=bind,from=build,source=/source/dist,target=/dist \
    pip install --no-cache-dir "$(ls /dist/*.whl)[cu$CUDA]" "nvidia-nccl-cu$CUDA"
# NVIDIA's container runtime reads the first two. Some clusters mount the driver at /usr/local/nvidia instead.
ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
WORKDIR /results
CMD ["collbench", "--help"]
