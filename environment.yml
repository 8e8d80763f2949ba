# What builds and tests opwire. Python packages are in requirements/.
name: opwire
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gxx_linux-64=16
  - sysroot_linux-64=2.28
  - cmake>=4.4
  - ninja
  - ccache
  - pkg-config
  - patchelf
  - xz
  - zlib
  - libgrpc=1.82
  - libprotobuf=7.35
  - onednn=3.13.4=omp*
  - libhwy=1.4
  - prometheus-cpp=1.3
  - cpp-httplib
  - libopentelemetry-cpp
  - libopentelemetry-cpp-headers
  - cli11
  - nlohmann_json
  - gtest
  - gmock
  - grpcurl
  - kubernetes-helm
  - clang-tools=22
  - python=3.12
  - pip
