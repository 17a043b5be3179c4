"""`NNModel` gives what ONNX Runtime and PyTorch give, or refuses."""

import numpy as np
import pytest

import caspar as cp

onnx, runtime, torch = map(pytest.importorskip, ("onnx", "onnxruntime", "torch"))
nn, F, N, T = torch.nn, torch.nn.functional, onnx.helper.make_node, onnx.TensorProto

X = np.float32([0.3, -1.7, 2.6, 0.9, -0.2, 1.4, 7.5, 0, -3.1, 0.6, 1.1, -5.2])
STORED = {
    "two": np.float32([0.5, 2]),
    "three": np.float32([0.5, 2, 3]),
    "block": X[:6].reshape(2, 3),
    "half": np.float32(0.5),
    "yes": np.array(True),
    "no": np.array(False),
    "whole": np.array([2]),
    "shape": np.array([0, -1]),
}


def one(kind, *inputs, **attributes):
    return [N(kind, ["x", *inputs], ["y"], **attributes)]


def as_integers(*nodes):
    return [N("Cast", ["x"], ["i"], to=T.INT64), *nodes, N("Cast", ["j"], ["y"], to=T.FLOAT)]


def saved(folder, nodes, opset=20, shape=(1, 2, 2, 3)):
    ends = [[onnx.helper.make_tensor_value_info(name, T.FLOAT, s)] for name, s in (("x", shape), ("y", None))]
    stored = [onnx.numpy_helper.from_array(np.array(x), name) for name, x in STORED.items()]
    opsets = [onnx.helper.make_opsetid("", opset), onnx.helper.make_opsetid("mine", 1)]
    graph = onnx.helper.make_graph(nodes, "graph", *ends, stored)
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=9), folder / "net.onnx")
    return folder / "net.onnx"


GRAPHS = [
    *(
        (one(kind, **axis), opset)
        for kind in ("Softmax", "LogSoftmax")
        for axis in ({}, {"axis": 2}, {"axis": -3})
        for opset in (11, 13)
    ),
    *((one(kind), 20) for kind in ("Selu", "Elu", "LeakyRelu", "Gelu", "Mish", "Softplus", "Softsign", "Transpose")),
    (one("Selu", alpha=2.0, gamma=3.0), 20),
    (one("Elu", alpha=0.3), 20),
    (one("LeakyRelu", alpha=0.3), 20),
    (one("Gelu", approximate="tanh"), 20),
    (one("Clip", min=-1.0), 10),
    (one("Clip", "", "half"), 11),
    (one("Dropout", ratio=0.3), 10),
    (one("Dropout", "half", "no", seed=1), 13),
    (one("Transpose", perm=[0, 3, 1, 2]), 20),
    (one("Concat", "x", axis=-2), 20),
    (one("LayerNormalization", "three"), 20),
    (one("LayerNormalization", "block", "block", axis=2, epsilon=0.1), 20),
    (one("BatchNormalization", *["two"] * 4, epsilon=0.1, momentum=0.5), 20),
    ([N("Flatten", ["x"], ["a"], axis=-1), N("Gemm", ["a", "block", "two"], ["y"], transB=1, alpha=2.0, beta=3.0)], 20),
    ([N("Flatten", ["x"], ["a"], axis=2), N("Gemm", ["a", "block", ""], ["y"], transA=1)], 20),
    ([N("Transpose", ["block"], ["a"]), *one("MatMul", "a")], 20),
    ([N("Reshape", ["x", "shape"], ["a"]), N("Softmax", ["a"], ["y"])], 20),
    (
        [
            N("Constant", [], ["a"], value_ints=[3]),
            N("Concat", ["a", "whole", "whole"], ["s"], axis=0),
            *one("Reshape", "s"),
        ],
        20,
    ),
    (as_integers(N("Identity", ["i"], ["j"])), 20),
    (as_integers(N("Div", ["i", "whole"], ["j"])), 20),
    ([N("Cast", ["x"], ["a"], to=T.BOOL), N("Cast", ["a"], ["y"], to=T.FLOAT)], 20),
]


@pytest.mark.parametrize(("nodes", "opset"), GRAPHS, ids=["-".join(x.op_type for x in nodes) for nodes, _ in GRAPHS])
def test_onnx_runtime_agrees(tmp_path, nodes, opset):
    path, x = saved(tmp_path, nodes, opset), cp.Symbol("x", value=X)
    (theirs,) = runtime.InferenceSession(path).run(None, {"x": X.reshape(1, 2, 2, 3)})
    np.testing.assert_allclose(cp.evaluate(cp.NNModel(path)(x)), theirs.ravel(), atol=1e-5)


@pytest.mark.parametrize(
    ("nodes", "opset", "cause"),
    [
        (one("Relu", slope=2.0), 20, "slope"),
        (one("Elu", "half"), 20, "too many"),
        (one("Relu", domain="mine"), 20, "mine.Relu"),
        (one("Add", "half"), 6, "opset is 6"),
        (one("Dropout", "half", "yes"), 20, "training_mode"),
        (one("BatchNormalization", *["two"] * 4, training_mode=1), 20, "training_mode"),
        ([N("BatchNormalization", ["x", *["two"] * 4], ["y", *"abcd"])], 9, "training mode"),
        ([N("LayerNormalization", ["x", "three"], ["a", "y"])], 20, "first output"),
        ([N("Cast", ["x"], ["a"], to=T.UINT8), N("Cast", ["a"], ["y"], to=T.FLOAT)], 20, "to is 2"),
    ],
)
def test_what_is_not_read_is_refused(tmp_path, nodes, opset, cause):
    with pytest.raises(cp.FormatError, match=cause):
        cp.NNModel(saved(tmp_path, nodes, opset))(X)


def test_rows_that_are_mixed_are_refused(tmp_path):
    rows = X.reshape(4, 3)
    for network in (saved(tmp_path, one("Softmax", axis=0), shape=("n", 3)), nn.Softmax(0)):
        with pytest.raises(cp.ModelError, match="mixes the rows"):
            cp.NNModel(network)(rows)
    network = cp.NNModel(saved(tmp_path, one("Softmax"), shape=("n", 3)))
    np.testing.assert_allclose(cp.evaluate(network(rows)), torch.tensor(rows).softmax(1), atol=1e-6)


class Module(nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, layer
        self.register_buffer("scale", torch.rand(12))

    def forward(self, x):
        return self.function(self, x)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def on_heads(layer):
    return Module(lambda m, x: m.layer(x.view(-1, 4, 3)).flatten(1), layer)


MODULES = {
    "softmax": on_heads(nn.Softmax(1)),
    "log_softmax": Module(lambda m, x: F.log_softmax(x.view(-1, 4, 3), dim=-1)),
    "layer norm": on_heads(nn.LayerNorm(3)),
    "layer norm of two axes": on_heads(nn.LayerNorm((4, 3), bias=False)),
    "batch norm": on_heads(nn.BatchNorm1d(4)),
    "linear": on_heads(nn.Linear(3, 2)),
    "flatten": on_heads(nn.Sequential(nn.Flatten(), nn.Linear(12, 2))),
    "subclass": Doubled(12, 2),
    "in place": Module(lambda m, x: m.layer(y := 2 * x) + y, nn.ReLU(inplace=True)),
    "training": Module(lambda m, x: 2 * x if m.training else F.dropout(x, training=m.training)),
    "buffer": Module(lambda m, x: x * (1 / m.scale) + torch.ones(12)),
}


@pytest.mark.parametrize("name", MODULES)
def test_pytorch_agrees_after_new_weights(name):
    network = cp.NNModel(module := MODULES[name].train())
    formula = network(X)
    assert module.training
    for value in module.state_dict().values():
        value += torch.rand(value.shape).to(value)
    network.load(module)
    np.testing.assert_allclose(cp.evaluate(formula), module.eval()(torch.tensor(X[None]))[0].detach(), atol=1e-4)


def test_a_module_for_vectors():
    for module in (nn.Softmax(0), Module(lambda m, x: x[0] * x[1:])):
        np.testing.assert_allclose(cp.evaluate(cp.NNModel(module)(X)), module(torch.tensor(X)), atol=1e-6)


def test_modules_that_would_differ_are_refused():
    hooked, patched = nn.Tanh(), nn.Tanh()
    hooked.register_forward_hook(lambda module, x, y: 2 * y)
    patched.forward = torch.sin
    for module, cause in [
        (hooked, "forward hook"),
        (patched, "another forward"),
        (Module(lambda m, x: F.dropout(x)), "even in evaluation mode"),
        (Module(lambda m, x: x + torch.rand(12)), "other values"),
        (Module(lambda m, x: x[:, :2].relu_().sum() + x), "other values"),
    ]:
        with pytest.raises(cp.ModelError, match=cause):
            cp.NNModel(module)(X)
    with pytest.raises(cp.ModelError, match=r"no weight '0\.bias'"):
        cp.NNModel(nn.Linear(2, 2)).load(nn.Sequential(nn.Linear(2, 2)))
