import os


def current_package_version():
    return os.environ.get("STAND_IN_VERSION", "2.6.0")
