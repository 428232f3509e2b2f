"""`python -m paddle_fused.fastdeploy`: compares every op that we would swap with your own."""

from .doctor import main

if __name__ == "__main__":
    raise SystemExit(main())
