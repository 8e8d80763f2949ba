# docker build -t opwire .                    the GPU image
# docker build -t opwire:cpu --target cpu .   the CPU image; see docs/packaging.md
ARG BUILD_BASE=nvidia/cuda:13.0.2-cudnn-devel-ubuntu24.04
ARG GPU_BASE=nvidia/cuda:13.0.2-cudnn-runtime-ubuntu24.04
ARG CPU_BASE=debian:12-slim
ARG MICROMAMBA_IMAGE=mambaorg/micromamba:2

FROM ${MICROMAMBA_IMAGE} AS micromamba

FROM ${BUILD_BASE} AS build
COPY --from=micromamba /bin/micromamba /usr/local/bin/
COPY --from=micromamba /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
ENV MAMBA_ROOT_PREFIX=/root/.cache/mamba
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/root/.cache,sharing=locked \
    ./dev build opwire-server gpu-library \
    && ./dev exec tools/package --server-only --out /out/gpu \
    && cp -a /out/gpu /out/cpu && rm -f /out/cpu/lib/libopwire_gpu.so

FROM ${CPU_BASE} AS cpu
COPY --from=build /out/cpu /opt/opwire
# For an https:// --otlp-endpoint.
COPY --from=micromamba /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
ENV PATH=/opt/opwire/bin:$PATH OPWIRE_LISTEN=0.0.0.0:50051 OPWIRE_METRICS_LISTEN=0.0.0.0:9464
USER 65532:65532
EXPOSE 50051 9464
HEALTHCHECK --interval=10s --start-period=10s CMD ["opwire-server", "--probe"]
ENTRYPOINT ["opwire-server"]

FROM ${GPU_BASE} AS gpu
COPY --from=build /out/gpu /opt/opwire
ENV PATH=/opt/opwire/bin:$PATH OPWIRE_LISTEN=0.0.0.0:50051 OPWIRE_METRICS_LISTEN=0.0.0.0:9464 \
    OPWIRE_KERNEL_CACHE_DIR=/var/cache/opwire
RUN install --directory --owner 65532 --group 65532 --mode 700 /var/cache/opwire
VOLUME /var/cache/opwire
USER 65532:65532
EXPOSE 50051 9464
# Each GPU loads its libraries and checks its kernels first.
HEALTHCHECK --interval=10s --start-period=120s CMD ["opwire-server", "--probe"]
ENTRYPOINT ["opwire-server"]
