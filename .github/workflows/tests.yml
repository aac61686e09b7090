name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  fast:
    name: ${{ matrix.system }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { system: Linux x86-64, runner: ubuntu-24.04, extras: "dev,cuda13" }
          - { system: Linux aarch64, runner: ubuntu-24.04-arm, extras: "dev,cuda13" }
          - { system: Windows x86-64, runner: windows-2025, extras: dev }
          - { system: macOS arm64, runner: macos-15, extras: dev }
    steps:
      - name: Keep line ends as they are
        run: git config --global core.autocrlf false
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install
        run: python -m pip install --editable ".[${{ matrix.extras }}]"
      - name: Test the installation
        run: python -m nxrt doctor
      - name: Run the fast tests
        run: python -m pytest -n auto -m "not slow"
