"""FastDeploy as the tests meet it: a real tree on the CPU, or a stand-in for its release 2.6."""
