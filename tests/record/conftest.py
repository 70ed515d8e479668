from support.cuda import replay

__all__ = ["replay"]
