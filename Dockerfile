# Any Debian-like image with Python 3.11 or later and its venv module will do.
ARG BASE=python:3.13-slim

FROM ${BASE} AS build
WORKDIR /source
COPY . .
RUN python3 -m venv /opt/wake-daemon \
    && /opt/wake-daemon/bin/pip install --quiet --no-cache-dir -c constraints.txt '.[postgres]' \
    && /opt/wake-daemon/bin/pip uninstall --quiet --yes pip setuptools

FROM ${BASE}
RUN useradd --uid 10001 --home-dir /data --no-create-home --shell /usr/sbin/nologin wake \
    && install -d -o wake -g wake -m 700 /data
COPY --from=build /opt/wake-daemon /opt/wake-daemon
# Every interface, or a published port could not reach it. Callers still need a token.
ENV PATH=/opt/wake-daemon/bin:$PATH \
    WAKE_DAEMON_DB=/data/graph.sqlite \
    WAKE_DAEMON_STATE_DIR=/data/state \
    WAKE_DAEMON_LISTEN=0.0.0.0:8377
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 8377
HEALTHCHECK --interval=30s --timeout=10s --start-period=30s CMD \
    if [ "$WAKE_DAEMON_LISTEN" = off ]; then wake-daemon status --check; \
    else python3 -c "import sys, urllib.request as r; r.build_opener(r.ProxyHandler({})).open(sys.argv[1])" \
    "http://127.0.0.1:${WAKE_DAEMON_LISTEN##*:}/readyz"; fi
STOPSIGNAL SIGTERM
ENTRYPOINT ["wake-daemon"]
CMD ["run"]
