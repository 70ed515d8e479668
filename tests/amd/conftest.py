from support.rocm import mock_rocm

__all__ = ["mock_rocm"]
