# The compiler of ./dev sanitize and ./dev fuzz. The libraries stay those of environment.yml.
name: opwire-sanitizers
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clangxx=22
  - compiler-rt=22
  - lld=22
  - llvm-openmp
  - llvm-tools=22
