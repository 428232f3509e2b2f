"""A stand-in for FastDeploy's LLM server: its module paths, and how each module finds its ops."""
