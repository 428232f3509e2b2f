"""A failed import of a plugin is swallowed, but a failed call is not."""

from importlib.metadata import distributions

from fastdeploy import envs


def load_model_register_plugins():
    allowed = None if envs.FD_PLUGINS is None else envs.FD_PLUGINS.split(",")
    entries = {
        entry.name: entry
        for distribution in distributions()
        for entry in distribution.entry_points
        if entry.group == "fastdeploy.model_register_plugins"
    }
    for name, entry in entries.items():
        if allowed is None or name in allowed:
            try:
                plugin = entry.load()
            except Exception as error:
                print(f"Failed to load plugin {name}: {error}")
            else:
                plugin()
