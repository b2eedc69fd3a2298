# The tag of llama.cpp's official image: server-rocm, server-vulkan, server-cuda, or server (CPU).
ARG LLAMA_TAG=server-rocm
ARG BASE_IMAGE=ghcr.io/ggml-org/llama.cpp:${LLAMA_TAG}

FROM ${BASE_IMAGE} AS python
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3 python3-venv \
    && rm -rf /var/lib/apt/lists/*

FROM python AS build
COPY pyproject.toml constraints.txt README.md /src/
COPY grafana /src/grafana
COPY proxy /src/proxy
RUN python3 -m venv /opt/llama-dealer \
    && /opt/llama-dealer/bin/pip install --no-cache-dir --constraint /src/constraints.txt /src

FROM python
COPY --from=build /opt/llama-dealer /opt/llama-dealer
# 1000 is the first user on most hosts, so that user's mounted files can be read.
# Ubuntu images have given the number to a user of their own already.
RUN ln -s /opt/llama-dealer/bin/llama-dealer /usr/local/bin/ \
    && useradd --non-unique --uid 1000 --create-home dealer \
    && install -d -o 1000 /cache \
    && mkdir /config /models /opt/llama

# A build mounted at /opt/llama is found before the image's own in /app.
ENV PATH=/opt/llama:/app:${PATH} \
    LD_LIBRARY_PATH=/opt/llama:/app${LD_LIBRARY_PATH:+:${LD_LIBRARY_PATH}} \
    XDG_CACHE_HOME=/cache \
    XDG_STATE_HOME=/cache/state \
    DEALER_CONFIG=/config/config.yaml \
    DEALER_LISTEN=0.0.0.0:8080

USER dealer
# Not /app: llama.cpp loads backends from the working directory, which would mix two builds.
WORKDIR /config
EXPOSE 8080
HEALTHCHECK --start-period=2m CMD ["curl", "--fail", "--silent", "http://127.0.0.1:8080/health"]
ENTRYPOINT ["llama-dealer"]
CMD ["serve"]
