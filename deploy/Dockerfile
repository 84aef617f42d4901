# From the repository's root: docker build --file deploy/Dockerfile --target gateway --tag tokenway .
#   gateway  remote engines only, without torch (the default)
#   cpu      with transformers and llama.cpp, without CUDA
#   cuda     with transformers on an NVIDIA GPU; the node provides the driver
ARG PYTHON_IMAGE=python:3.11-slim-bookworm

FROM ${PYTHON_IMAGE} AS build-gateway
WORKDIR /src
COPY . .
RUN python -m venv /opt/tokenway
RUN /opt/tokenway/bin/pip install --no-cache-dir --constraint .ci/constraints.txt '.[otel]'

FROM build-gateway AS build-cpu
RUN apt-get update && apt-get install --yes --no-install-recommends build-essential
# First and by itself, since PyPI's torch would bring gigabytes of CUDA.
RUN pip install --no-cache-dir uv \
    && uv pip install --no-cache --python /opt/tokenway/bin/python --constraint .ci/constraints.txt --torch-backend cpu torch
# A native build would crash on a node with an older CPU than the builder's.
RUN CMAKE_ARGS="-DGGML_NATIVE=OFF" \
    /opt/tokenway/bin/pip install --no-cache-dir --constraint .ci/constraints.txt '.[transformers,llama-cpp]'

FROM build-gateway AS build-cuda
RUN /opt/tokenway/bin/pip install --no-cache-dir --constraint .ci/constraints.txt '.[transformers]'

FROM ${PYTHON_IMAGE} AS runtime
RUN useradd --uid 10001 --user-group --create-home --home-dir /cache tokenway
# Only /cache and /tmp are written to.
ENV PATH=/opt/tokenway/bin:$PATH HOME=/cache HF_HOME=/cache/huggingface
EXPOSE 8000
ENTRYPOINT ["tokenway"]
CMD ["serve", "--config", "/etc/tokenway/tokenway.yaml", "--host", "0.0.0.0"]

FROM runtime AS cpu
RUN apt-get update && apt-get install --yes --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/*
COPY --from=build-cpu /opt/tokenway /opt/tokenway
USER 10001:10001

FROM runtime AS cuda
# Triton compiles a C launcher for its kernels at run time.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
# GKE mounts the driver under /usr/local/nvidia, and adds it to no path.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib \
    PATH=$PATH:/usr/local/nvidia/bin
COPY --from=build-cuda /opt/tokenway /opt/tokenway
USER 10001:10001

FROM runtime AS gateway
COPY --from=build-gateway /opt/tokenway /opt/tokenway
USER 10001:10001
