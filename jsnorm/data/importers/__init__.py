"""Read datasets and corruption suites in the layouts that they are published in."""
