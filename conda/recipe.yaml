# rattler-build build --recipe conda/recipe.yaml
package:
  name: caspar-optimizer
  version: "0.1.0"

source:
  path: ..
  filter: [LICENSE, README.md, pyproject.toml, src/]

build:
  noarch: python
  python:
    entry_points:
      - caspar = caspar.cli:main
  script:
    # libopenblas takes this one's place, and `pip check` should not miss it.
    - sed -i 's/"scipy-openblas32[^"]*",//' pyproject.toml
    - python -m pip install --no-deps --no-build-isolation .
    # Where the environment's compilers, pkg-config and CMake look.
    - cp -R src/caspar/cpp/include src/caspar/cpp/share "$PREFIX"

requirements:
  host:
    - python 3.11.*
    - hatchling >=1.27
    - pip
  run:
    - __linux
    - python >=3.11
    - c-compiler
    # Caspar gives its own copy one thread, which a build with OpenMP would not heed.
    - libopenblas >=0.3.30 *pthreads*
    - numpy >=2.3
    - scipy >=1.16
    - platformdirs >=4
    - pyyaml >=6
    - rich >=13
    - typer >=0.18
    - pymetis >=2025.2

tests:
  - python:
      imports: [caspar]
  - script:
      - caspar demo --target cpu

about:
  summary: "A compiler for nonlinear optimization: Python mathematics in, fused CUDA or C out"
  license: Apache-2.0
  license_file: LICENSE
