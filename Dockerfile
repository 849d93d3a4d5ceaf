FROM python:3.11-slim

RUN apt-get update \
    && apt-get install --yes --no-install-recommends fonts-wqy-microhei libseccomp2 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home flatness \
    && install --directory --owner flatness /data /cache

COPY pyproject.toml requirements.lock README.md LICENSE /source/
COPY flatness /source/flatness
COPY app /source/app
COPY worker /source/worker
RUN pip install --no-cache-dir --constraint /source/requirements.lock /source

USER 10001
WORKDIR /home/flatness
ENV FLATNESS_DATA_DIR=/data FLATNESS_CACHE_DIR=/cache FLATNESS_LOG_FORMAT=json
ENTRYPOINT ["flatness"]
CMD ["serve", "--host", "0.0.0.0"]
