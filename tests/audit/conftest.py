from tests.harbor.conftest import engine, root  # noqa: F401
