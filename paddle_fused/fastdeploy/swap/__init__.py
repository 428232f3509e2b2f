"""Puts our ops where FastDeploy and Paddle look theirs up."""
