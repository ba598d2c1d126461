from tests.twofold.training.emulation import device  # noqa: F401
