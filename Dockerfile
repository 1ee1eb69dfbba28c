# The official vLLM image with vguard in front of it:
#   docker build --build-arg VLLM_TAG=v0.36.0 -t vguard:v0.36.0 .
ARG VLLM_TAG=v0.36.0
FROM vllm/vllm-openai:${VLLM_TAG}

COPY pyproject.toml README.md /opt/vguard/
COPY vguard /opt/vguard/vguard
COPY configs/docker/entrypoint.sh /opt/vguard/entrypoint.sh

# The build fails, naming the package, if this changed the version of any that the image brought.
RUN python3 -m pip list --format=freeze >/opt/vguard/before.txt \
    && PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir /opt/vguard \
    && python3 -m pip list --format=freeze >/opt/vguard/after.txt \
    && chmod -R a+rX /opt/vguard \
    && ! grep -vxFf /opt/vguard/after.txt /opt/vguard/before.txt

# Swarm and autoheal replace an unhealthy container, so a start gets an hour and a recovery ten minutes.
# Docker reserves the statuses above 1.
HEALTHCHECK --interval=15s --timeout=10s --start-period=1h --retries=40 \
    CMD ["sh", "-c", "vguard status || exit 1"]

ENTRYPOINT ["sh", "/opt/vguard/entrypoint.sh"]
