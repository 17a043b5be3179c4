from caspar.model.expr import apply
from caspar.model import products
def call(function, args, options):
    name = function.__name__
    if name == "matmul": return products.matmul(*args)
    return apply({"subtract": "sub", "multiply": "mul", "divide": "div", "power": "pow"}.get(name, name), *args)
