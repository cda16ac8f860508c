# The server and the sidecar in one image. From the root of the repository:
#   docker build --file deploy/Dockerfile --tag REGISTRY/rdzv:VERSION .
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
COPY pyproject.toml README.md /source/
COPY client /source/client
COPY rendezvous /source/rendezvous
RUN python3 -m venv /opt/rdzv \
    && /opt/rdzv/bin/pip install --no-cache-dir /source \
    && /opt/rdzv/bin/pip uninstall --yes pip setuptools

FROM ${BASE}
COPY --from=build /opt/rdzv /opt/rdzv
# A new Docker volume takes its owner from this folder.
RUN install --directory --owner 65532 --group 65532 /state
ENV PATH=/opt/rdzv/bin:/usr/local/bin:/usr/bin:/bin
# A number, so that Kubernetes can tell that it is not root.
USER 65532:65532
EXPOSE 29400 29401
CMD ["rdzv-server", "--host=0.0.0.0", "--http-port=29401", "--state-dir=/state"]
