# Builds what a release needs when a version is tagged, and attaches it to a draft release.
# It passes actionlint, but has never run. It publishes to no registry.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel-and-archive:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, target: x86_64-unknown-linux-gnu }
          - { runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu }
          - { runner: macos-15-intel, target: x86_64-apple-darwin }
          - { runner: macos-15, target: aarch64-apple-darwin }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
      - uses: PyO3/maturin-action@v1
        with:
          target: ${{ matrix.target }}
          rust-toolchain: "1.95"
          # On Linux, the archive's program gets this old a glibc too.
          manylinux: "2_28"
          args: --release --out wheels
      - name: Run the wheel in an empty folder
        run: |
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install wheels/*.whl
          cd "$(mktemp -d)"
          "$RUNNER_TEMP/venv/bin/warmlane" compare
      - name: Archive the same program
        env:
          NAME: warmlane-${{ matrix.target }}
        run: |
          mkdir dist "$NAME"
          cp wheels/*.whl dist/
          cp "$RUNNER_TEMP/venv/bin/warmlane" README.md CHANGELOG.md LICENSE-* "$NAME/"
          tar -czf "dist/$NAME.tar.gz" "$NAME"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: dist/

  image:
    strategy:
      matrix:
        include:
          - { runner: ubuntu-24.04, arch: amd64 }
          - { runner: ubuntu-24.04-arm, arch: arm64 }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
      - name: Build the image, and save it for `docker load`
        env:
          ARCH: ${{ matrix.arch }}
        run: |
          tag="warmlane:$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)"
          docker build -f deploy/Dockerfile -t "$tag" .
          docker run --rm "$tag" --help
          mkdir dist
          docker save "$tag" | gzip >"dist/warmlane-image-$ARCH.tar.gz"
      - uses: actions/upload-artifact@v4
        with:
          name: image-${{ matrix.arch }}
          path: dist/

  draft:
    if: github.ref_type == 'tag'
    needs: [wheel-and-archive, image]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - env:
          GH_TOKEN: ${{ github.token }}
        run: |
          (cd dist && sha256sum -- * >../SHA256SUMS)
          gh release create "$GITHUB_REF_NAME" --draft --notes-file CHANGELOG.md SHA256SUMS dist/*
