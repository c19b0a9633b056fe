# What Linux can only type-check: the tests and `doctor` on Apple Silicon.
name: macOS

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: macos-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    # Named, it fails a pipeline in which any command fails.
    shell: bash

jobs:
  test:
    runs-on: macos-26
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - name: Find the Metal compiler
        run: xcrun -sdk macosx metal --version || xcodebuild -downloadComponent MetalToolchain
      - name: Lint the launchd file
        run: plutil -lint config/queuellm.plist
      - name: Build
        id: build
        run: cargo build --release --locked
      - name: Test
        run: cargo test --release --locked --no-fail-fast
      # A failed test makes the report more useful, not less.
      - name: Doctor
        if: ${{ !cancelled() && steps.build.outcome == 'success' }}
        run: target/release/queuellm doctor | tee -a "$GITHUB_STEP_SUMMARY"
