# This workflow has not yet been run on GitHub, and the tests have run on Linux only.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.11"]
        include:
          - os: ubuntu-latest
            python: "3.14"
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - name: Keep line endings as they are committed
        run: git config --global core.autocrlf false
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - name: Install make
        if: runner.os == 'Windows'
        run: choco install make --no-progress
      - run: make demo
      - run: make lint
      - run: make docs
      - name: Add the peers that some tests compare with
        if: runner.os == 'Linux' && matrix.python == '3.11'
        run: make peers
      - run: make test
