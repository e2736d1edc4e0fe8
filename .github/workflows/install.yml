# Too slow for every push; start it before a release, or after a change of dependencies.
name: Install

on: workflow_dispatch

permissions:
  contents: read

jobs:
  install:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        options:
          - --way wheels
          - --way git root --preset tiny
          - --way wheels --preset tiny --lowest
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # It is cloned again, by the check and by pip.
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python tools/check_install.py ${{ matrix.options }}
