def in_profile_run_mode():
    return False
