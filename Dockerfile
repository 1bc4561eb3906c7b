# Files keep the modes that they have in the clone. Under umask 077, no image's own user could read them.
FROM redis:8 AS redis
COPY deploy/redis.conf /etc/redis.conf
RUN chmod a+r /etc/redis.conf

FROM python:3.14-slim AS build
# "[train]" adds TensorFlow and LightGBM. The server needs neither. deploy/kuberay.yaml needs "[train,ray]".
ARG EXTRAS=""
RUN python -m venv /opt/venv
COPY . /src
RUN chmod -R a+rX /src
RUN /opt/venv/bin/pip install --no-cache-dir --constraint /src/constraints.txt "/src${EXTRAS}"

FROM python:3.14-slim
ARG EXTRAS=""
# LightGBM links to the system's OpenMP library.
RUN case "$EXTRAS" in *train*) \
    apt-get update && apt-get install --yes --no-install-recommends libgomp1 && rm -r /var/lib/apt/lists ;; esac
# KubeRay's probes run wget, and it may start Ray in a login shell, which resets PATH.
RUN case "$EXTRAS" in *ray*) \
    apt-get update && apt-get install --yes --no-install-recommends wget && rm -r /var/lib/apt/lists \
    && echo 'PATH=/opt/venv/bin:$PATH' > /etc/profile.d/venv.sh ;; esac
RUN useradd --create-home --uid 10001 sageserve && install -d -o sageserve /models
COPY --from=build /opt/venv /opt/venv
COPY --from=build /src/cli/sageserve_cli/demo_data /demo
ENV PATH=/opt/venv/bin:$PATH \
    NUMBA_CACHE_DIR=/home/sageserve/kernels \
    SAGESERVE_MODELS=/models \
    SAGESERVE_REQUIRE_STORE=1
USER 10001
WORKDIR /home/sageserve
# Proves the install, and leaves the kernels compiled.
RUN sageserve demo
EXPOSE 50051
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s CMD ["sageserve", "health"]
ENTRYPOINT ["sageserve"]
CMD ["serve", "--host", "0.0.0.0"]
