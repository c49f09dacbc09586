# Publishing needs the repository variable IMAGE, as registry/owner/name. The login is the workflow's own token, which
# suits GitHub's registry, unless the secrets REGISTRY_USER and REGISTRY_PASSWORD are set.
name: Test and release

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

env:
  IMAGE: ${{ vars.IMAGE }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-go@v6
        with: {go-version: "1.26", cache: false}
      - uses: mamba-org/setup-micromamba@v2
      - run: rustup toolchain install 1.95 --component clippy,rustfmt && rustup default 1.95
      - uses: actions/cache@v4
        with:
          path: ~/.cache/stepback
          key: lab-${{ hashFiles('Cargo.lock', 'tests/lab/install') }}
          restore-keys: lab-
      # Docker's own containerd package stands in the way of the distribution's, which the test cluster uses.
      - run: sudo apt-get remove -y containerd.io
      - run: sudo --preserve-env env "PATH=$PATH" .ci/run
      - if: always()
        run: sudo chown -R "$USER" ~/.cache/stepback

  # Each on its own architecture: under emulation the build takes hours.
  image:
    needs: test
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    permissions: {contents: read, packages: write}
    steps:
      - uses: actions/checkout@v5
      - run: docker build --tag stepback . && docker run --rm --read-only stepback --version
      - if: github.ref_type == 'tag'
        env:
          ARCH: ${{ matrix.arch }}
          LOGIN: ${{ secrets.REGISTRY_USER || github.actor }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: |
          docker login "${IMAGE%%/*}" --username "$LOGIN" --password-stdin <<<"$PASSWORD"
          docker tag stepback "$IMAGE:$ARCH-$GITHUB_SHA"
          docker push "$IMAGE:$ARCH-$GITHUB_SHA"

  publish:
    if: github.ref_type == 'tag'
    needs: image
    runs-on: ubuntu-24.04
    permissions: {packages: write}
    steps:
      - env:
          LOGIN: ${{ secrets.REGISTRY_USER || github.actor }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: |
          docker login "${IMAGE%%/*}" --username "$LOGIN" --password-stdin <<<"$PASSWORD"
          docker buildx imagetools create --tag "$IMAGE:${GITHUB_REF_NAME#v}" "$IMAGE":{amd64,arm64}-"$GITHUB_SHA"
