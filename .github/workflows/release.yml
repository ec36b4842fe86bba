# A tag such as v0.1.0 builds the wheels and archives, checks each wheel on its own kind of processor, and drafts a
# release. A run started by hand only builds and checks.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: mamba-org/setup-micromamba@v2
        with: {init-shell: none}
      - run: scripts/check-oldest-rust
      - run: scripts/build-release
      - uses: actions/upload-artifact@v4
        with: {name: dist, path: dist/}

  check:
    needs: build
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: actions/download-artifact@v4
        with: {name: dist, path: dist/}
      - run: scripts/check-wheel dist/*"_$(uname -m)".whl

  draft:
    if: github.event_name == 'push'
    needs: check
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with: {name: dist, path: dist/}
      - name: Check that the tag is the version in Cargo.toml
        run: ls "dist/collbench-${GITHUB_REF_NAME#v}-x86_64-linux.tar.gz"
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --verify-tag --notes "See CHANGELOG.md."
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
