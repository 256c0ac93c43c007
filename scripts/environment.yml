# What scripts/setup installs into .deps/. A build by pip gets the packages above the tests' ones.
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Toolchain. It builds against glibc 2.28, so that the programs run on older clusters too.
  - gxx=16.2.0
  - sysroot_linux-64=2.28
  - cmake=4.4.4
  - ninja=1.13.2
  - ccache=4.14
  # Launcher
  - cli11=2.7.2
  - spdlog=1.17.0
  - fmt=12.1.0  # The newest that this spdlog takes.
  - nlohmann_json=3.12.0
  - libboost-devel=1.91.0
  # Engine
  - yaml-cpp=0.8.0
  - zlib=1.3.2
  - cpptrace=1.0.4
  - libjpeg-turbo=3.2.0
  - libpng=1.6.59
  - onednn=3.13.4
  - xxhash=0.8.3
  # Tests
  - catch2=3.16.0
  - cuda-nvml-dev=13.2.51
  # Lint. clang-22 holds the built-in headers that clang-tidy needs.
  - clang-tools=22.1.0
  - clang-22=22.1.0
  - shellcheck=0.11.0
  - python=3.13
  - pip
  - pip:
      # The torch that users have, and the rest of the CUDA headers that its own include.
      - torch==2.16.0
      - cuda-toolkit[cccl,crt]
      # Tests and lint
      - accelerate==1.16.0
      - lightning==2.6.6
      - numpy==2.6.0
      - pandas==3.1.2
      - py-rattler==0.30.2
      - pytest==9.2.0
      - pytest-xdist==3.8.0
      - safetensors==0.8.0
      - scikit-build-core==1.2.1
      - torchvision==0.29.2
      - transformers==5.27.1
      - uv==0.14.1
      - mypy==2.5.0
      - ruff==0.17.9
