from support.viewer import view

__all__ = ["view"]
