name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          # The last version becomes `python`. scripts/dev.py runs the tests on the one in .python-version.
          python-version: |
            3.14
            3.15
          cache: pip
      - name: Run the demo from the base package on Python 3.15
        run: python -m pip install "--only-binary=:all:" . && python -m crispseg demo
      - run: python scripts/dev.py test
      - if: matrix.os == 'ubuntu-latest'
        run: python scripts/dev.py lint && python scripts/dev.py docs
