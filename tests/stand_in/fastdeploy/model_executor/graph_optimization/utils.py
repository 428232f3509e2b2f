PROFILING = False


def in_profile_run_mode():
    return PROFILING
