"""The measurements in docs/benchmarks.md. Run each from the repository's root: python -m benchmarks.NAME"""
