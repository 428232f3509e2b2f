"""Our kernels under FastDeploy's names and signatures, by the stage that calls them."""
