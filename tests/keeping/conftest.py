from tests.e2e.conftest import boot, model

__all__ = ["boot", "model"]
