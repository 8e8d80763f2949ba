# Gives the server every GPU. Needs the NVIDIA Container Toolkit.
# docker compose -f deploy/compose/compose.yaml -f deploy/compose/compose.gpu.yaml up --build
services:
  server:
    image: opwire:gpu
    build:
      target: gpu
      args: !reset {}
    environment:
      OPWIRE_REQUIRE_GPU: "true"
      CUDA_CACHE_PATH: /tmp/cuda
    volumes:
      - kernels:/var/cache/opwire
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

volumes:
  kernels:
