# One image for the server and for Ray's nodes, which need the same Python, Ray and taskbay.
#   docker build -f deploy/Dockerfile -t taskbay .
#   docker run -p 127.0.0.1:8000:8000 -e TASKBAY_TOKEN -v taskbay-state:/state taskbay
ARG BASE=python:3.12-slim-bookworm
FROM $BASE

# The judged MiMo tasks also need the `mimo` extra, abcmidi and a browser.
ARG EXTRAS=swe,hub,ray
ARG PIP_INDEX_URL
# KubeRay's probes use wget.
RUN apt-get update -qq \
    && apt-get install -y -qq --no-install-recommends bubblewrap git wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md LICENSE /source/
COPY server /source/server
COPY tools /source/tools
COPY skills /source/skills
# KubeRay runs Ray in a login shell, which resets PATH. Its autoscaler and probes need ray[default].
RUN python3 -m venv /opt/taskbay \
    && /opt/taskbay/bin/pip install --no-cache-dir "/source[$EXTRAS]" "ray[default]" \
    && ln -s /opt/taskbay/bin/taskbay /opt/taskbay/bin/ray /usr/local/bin/ \
    && useradd --create-home --uid 1000 taskbay \
    && install -d -o taskbay /state

USER 1000
WORKDIR /home/taskbay
# Ray's memory monitor kills Ray's own workers, so one greedy agent could void every episode on a node.
ENV TASKBAY_HOME=/state RAY_USAGE_STATS_ENABLED=0 RAY_memory_monitor_refresh_ms=0 RAY_worker_niceness=0
VOLUME /state
EXPOSE 8000
CMD ["taskbay", "serve", "--http", "0.0.0.0:8000"]
