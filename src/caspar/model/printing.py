from caspar.model.expr import Expr


def show(e: Expr) -> str:
    return f"<{e.op} {e.shape}>"
