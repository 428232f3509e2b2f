"""Comes before Paddle is imported, whose warning about ccache concerns only those who compile."""

import warnings

warnings.filterwarnings("ignore", "No ccache found", UserWarning)
