"""What several tests and benchmarks share: checkpoints, files, servers and requests to run on."""
