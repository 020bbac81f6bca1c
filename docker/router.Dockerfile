# A router. It has the tokenizer's libraries, and no torch.
#   docker build -f docker/router.Dockerfile -t kvplane-router:0.1.0 .
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
COPY . /source
RUN python -m venv /opt/kvplane \
    && /opt/kvplane/bin/pip install --no-cache-dir --constraint /source/constraints.txt \
        "/source[router]"

FROM ${BASE}
COPY --from=build /opt/kvplane /opt/kvplane
RUN useradd --uid 10001 --user-group --create-home kvplane
ENV PATH=/opt/kvplane/bin:$PATH
USER 10001:10001
WORKDIR /home/kvplane
EXPOSE 8000 50051
ENTRYPOINT ["kvplane"]
