"""Times our ops beside their peers and a plain streaming kernel. See docs/performance.md."""
