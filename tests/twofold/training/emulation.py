from tests.conftest import device  # noqa: F401
from tests.emulation import padded_ends, spans  # noqa: F401
