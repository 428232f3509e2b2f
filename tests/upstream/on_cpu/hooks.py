"""The import hook, which makes some modules and patches others as soon as they have run."""

from importlib.machinery import ModuleSpec, PathFinder

from .absent import Absent


class Hooks:
    def __init__(self, made, patches, absent):
        self.made, self.patches, self.absent = made, patches, absent

    def find_spec(self, name, path=None, target=None):
        if name in self.made:
            return ModuleSpec(name, Maker(self.made[name]), is_package=True)
        if any(f"{name}.".startswith(f"{package}.") for package in self.absent):
            return ModuleSpec(name, Maker(lambda: Absent(name)), is_package=True)
        if name in self.patches and (spec := PathFinder.find_spec(name, path)):
            spec.loader = Patcher(spec.loader, self.patches[name])
            return spec
        return None


class Maker:
    def __init__(self, make):
        self.make = make

    def create_module(self, spec):
        return self.make()

    def exec_module(self, module):
        pass


class Patcher:
    def __init__(self, loader, patch):
        self.loader, self.patch = loader, patch

    def __getattr__(self, name):
        return getattr(self.loader, name)

    def exec_module(self, module):
        self.loader.exec_module(module)
        self.patch(module)
