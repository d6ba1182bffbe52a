# docker build -f docker/Dockerfile -t dalideg .    (--build-arg CUDA=13 for CUDA 13)
# CUDA's libraries come as wheels, and the driver from the host.
ARG BASE=python:3.14-slim-trixie
# hadolint ignore=DL3006
FROM ${BASE}

# torch.compile needs a compiler.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

ARG CUDA=12
WORKDIR /opt/dalideg
COPY pyproject.toml ./
COPY docker/requirements.py docker/install_dependencies.sh docker/
RUN sh docker/install_dependencies.sh "$CUDA"

COPY . .
RUN pip install --no-cache-dir --no-deps . && rm -rf build

# Caches go under HOME, which any --user can write. Some libraries need a user name.
ENV HOME=/runs/.home \
    USER=dalideg \
    DALIDEG_DATA=/data \
    DALIDEG_RUNS=/runs \
    PYTHONUNBUFFERED=1 \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility,video
RUN mkdir /data /runs && chmod 777 /runs
USER 1000:1000
# A relative --out is in the mounted volume.
WORKDIR /runs
ENTRYPOINT ["dalideg"]
CMD ["--help"]
