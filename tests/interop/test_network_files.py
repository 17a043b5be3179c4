"""`NNModel` reads the files of `torch.export` and TorchScript as PyTorch does, and runs nothing from them."""

import io
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest

import caspar as cp

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning",
    "ignore::FutureWarning",
    "ignore:No complete tensor",
    "ignore::torch.jit.TracerWarning",
)

X = np.random.default_rng(0).normal(size=(3, 4))


def export(module, x, path, **options):
    torch.export.save(torch.export.export(module, (x,), **options), path)


SAVE = {
    "exported": export,
    "dynamic": lambda module, x, path: export(module, x, path, dynamic_shapes=({0: torch.export.Dim.AUTO},)),
    "decomposed": lambda module, x, path: torch.export.save(
        torch.export.export(module, (x,)).run_decompositions(), path
    ),
    "scripted": lambda module, x, path: torch.jit.save(torch.jit.script(module), path),
    "traced": lambda module, x, path: torch.jit.save(torch.jit.trace(module, x, check_trace=False), path),
    "frozen": lambda module, x, path: torch.jit.save(torch.jit.freeze(torch.jit.script(module)), path),
}


@pytest.fixture
def saved(tmp_path):
    def saved(how, module, shape=(2, 4), dtype=torch.float32):
        SAVE[how](module, torch.ones(shape, dtype=dtype), buffer := io.BytesIO())
        (path := tmp_path / f"{len(list(tmp_path.iterdir()))}.onnx").write_bytes(buffer.getvalue())  # a wrong suffix
        return path

    torch.manual_seed(0)
    return saved


def trained(module):
    for value in module.state_dict().values():
        value += (torch.rand(value.shape) / 4).to(value)
    return module.eval()


def small(activation=nn.Tanh):
    return trained(nn.Sequential(nn.Linear(4, 3), activation(), nn.Linear(3, 2)))


def theirs(module, x=X):
    return module.double()(torch.tensor(x)).detach()


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.activations = nn.ModuleList([
            nn.ReLU(), nn.LeakyReLU(0.2), nn.ReLU6(), nn.Hardtanh(-0.3, 0.4), nn.Tanh(), nn.Sigmoid(), nn.LogSigmoid(),
            nn.SiLU(), nn.Mish(), nn.Softsign(), nn.Softplus(2, 1), nn.ELU(0.5), nn.SELU(), nn.GELU(), nn.GELU("tanh"),
            nn.Softmax(1), nn.LogSoftmax(-1), nn.Identity(),
        ])  # fmt: skip
        self.inner = nn.Sequential(
            nn.Linear(4, 6), nn.BatchNorm1d(6, 0.1), nn.ELU(inplace=True), nn.Dropout(), nn.LayerNorm(6, 0.01),
            nn.Linear(6, 4, bias=False), nn.Flatten(),
        )  # fmt: skip
        self.gain = nn.Parameter(torch.tensor(0.7))
        self.register_buffer("centre", torch.rand(8)[1::2])
        self.register_buffer("order", torch.tensor([2, 0]))

    def forward(self, x):
        y = self.inner((x - self.centre) / 2)
        y += self.gain * x
        a, b = y.chunk(2, dim=-1)
        parts = [1 - a * b.sin(), y[:, 1:3] ** 2, y[:, self.order], y.view(x.size(0), 2, -1).transpose(1, 2).mean(1)]
        parts.append(torch.where(y > 0, y.clamp(max=0.5), torch.sub(x, y, alpha=3)).to(x.dtype) * (x > 0).double())
        parts.append(F.normalize(torch.max(x, y), dim=-1))
        for activation in self.activations:
            parts.append(activation(y))
        return torch.cat(parts, 1)


@pytest.mark.parametrize(
    ("how", "dtype"),
    [(how, torch.float32) for how in ("exported", "decomposed", "scripted", "traced")]
    + [(how, torch.float64) for how in ("dynamic", "traced", "frozen")],
)
@pytest.mark.lowest
def test_values_and_slopes_are_those_of_pytorch(saved, how, dtype):
    module = trained(Everything().to(dtype))
    network, x = pickle.loads(pickle.dumps(cp.NNModel(saved(how, module, dtype=dtype)))), cp.Symbol("x", value=X[0])
    np.testing.assert_allclose(cp.evaluate(network(X)), theirs(module), atol=1e-11)
    slopes = torch.autograd.functional.jacobian(lambda x: module(x[None])[0].sum(), torch.tensor(X[0]))
    np.testing.assert_allclose(cp.evaluate(network(x).sum().grad(x)), slopes, atol=1e-10)
    assert how == "frozen" or set(network.parameters) == set(cp.NNModel(module).parameters)


@pytest.mark.parametrize("how", ["exported", "scripted", "traced"])
def test_new_weights_reach_a_compiled_function(saved, how):
    network, x = cp.NNModel(saved(how, small())), cp.Symbol("x", 4)
    function = cp.function([x], [network(x)], target="numpy")
    for source in (lambda module: saved("traced", module), torch.jit.script, lambda module: module):
        network.load(source(module := small()))
        np.testing.assert_allclose(np.ravel(function(X[0])), theirs(module, X[0]), atol=1e-12)


def test_a_file_of_another_form_is_not_loaded(saved):
    for first, second, cause in [
        (("traced", small()), ("traced", small(nn.ReLU)), "more than its weights"),
        (("frozen", small()), ("frozen", small()), "more than its weights"),
        (("traced", small()), ("frozen", small()), r"file has no weight '0\.bias'"),
        (("traced", nn.Linear(4, 2)), ("traced", nn.Linear(4, 3)), "has shape"),
    ]:
        formula = (network := cp.NNModel(saved(*first)))(X)
        with pytest.raises(cp.ModelError, match=cause):
            network.load(saved(*second))
        np.testing.assert_allclose(cp.evaluate(formula), theirs(first[1]), atol=1e-12)


class Formula(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("count", torch.zeros(1))

    def forward(self, x):
        return self.function(self, x)


@pytest.mark.parametrize("how", ["exported", "scripted", "traced"])
def test_shapes_of_the_input(saved, how):
    for module, shape in [(small(), (4,)), (small(), (1, 4)), (nn.Softmax(0), (4,))]:
        network = cp.NNModel(saved(how, module, shape))
        np.testing.assert_allclose(cp.evaluate(network(X[0])), theirs(module, X[0]), atol=1e-12)
    with pytest.raises(cp.ModelError, match=r"5 numbers|takes 4 numbers"):
        cp.NNModel(saved(how, small()))(np.ones(5))
    with pytest.raises(cp.ModelError, match="mixes the rows"):
        cp.NNModel(saved(how, nn.Softmax(0)))(X)


def test_other_types_and_objects_in_memory(saved):
    module = small().bfloat16()
    for source in (
        saved("traced", module, dtype=torch.bfloat16),
        torch.export.export(module.float(), (torch.ones(4),)),
    ):
        np.testing.assert_allclose(cp.evaluate(cp.NNModel(source)(X)), theirs(module), atol=1e-12)


def test_a_scripted_module_is_read_in_evaluation_mode(saved):
    module = trained(Everything().inner).train()
    np.testing.assert_allclose(cp.evaluate(cp.NNModel(saved("scripted", module))(X)), theirs(module.eval()), atol=1e-12)


@pytest.mark.parametrize("how", ["exported", "traced"])
def test_what_is_not_read_is_refused_by_name(saved, how):
    for module, cause in [
        (nn.Conv1d(2, 1, 1), "operator _?conv"),
        (nn.Dropout(), "dropout.*module.eval"),
        (nn.BatchNorm1d(4), "module.eval"),
        (Formula(lambda m, x: x + torch.rand(4)), "operator rand"),
        (Formula(lambda m, x: x.long() * x), "neither float32 nor float64"),
        (Formula(lambda m, x: x + m.count.add_(1)), "keeps a state"),
        (Formula(lambda m, x: (y := 2 * x)[:, :2].relu_().sum(1, keepdim=True) + y), "another view"),
        (Formula(lambda m, x: (x, 2 * x)), "one output|one tensor"),
    ]:
        with pytest.raises(cp.FormatError, match=cause):
            cp.NNModel(saved(how, module))(X[0])


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Restored(nn.Tanh):
    @torch.jit.export
    def __getstate__(self):
        return self.training

    @torch.jit.export
    def __setstate__(self, state: bool):
        self.training = state


def doubled(module, x: tuple[torch.Tensor], y):
    return 2 * y


def test_scripts_that_are_no_formula_are_refused(saved):
    (hooked := nn.Tanh()).register_forward_hook(doubled)
    for module, cause in [(Branching(), "torch.where"), (Restored(), "__setstate__"), (hooked, "forward hook")]:
        with pytest.raises(cp.FormatError, match=cause):
            cp.NNModel(saved("scripted", module))(X[0])


def rewritten(path, ending, change):
    """A copy of an archive with one part changed, or left out."""
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(copy := path.with_name("copy"), "w") as new:
        assert any(name.endswith(ending) for name in old.namelist())
        for name in old.namelist():
            if (data := change(old.read(name)) if name.endswith(ending) else old.read(name)) is not None:
                new.writestr(name, data)
    return copy


class Marker:
    """Unpickling it leaves a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_no_pickle_is_run(saved, tmp_path):
    marker, exported, scripted = Marker(tmp_path / "ran"), saved("exported", small()), saved("scripted", small())
    torch.save(marker, zipped := io.BytesIO())
    plain, network = pickle.dumps(marker), cp.NNModel(small())

    def files():
        for content in (small(), marker):
            for zip_it in (True, False):
                torch.save(content, tmp_path / "whole.pt2", _use_new_zipfile_serialization=zip_it)
                yield tmp_path / "whole.pt2"
        for content in (plain, zipped.getvalue()):
            yield rewritten(exported, "sample_inputs/model.pt", lambda _, content=content: content)
        for part in ("/data.pkl", "constants.pkl", "debug_pkl"):
            yield rewritten(scripted, part, lambda _: plain)
        flagged = rewritten(exported, "weights_config.json", lambda x: x.replace(b'pickle": false', b'pickle": true'))
        yield rewritten(flagged.rename(tmp_path / "flagged"), "weight_0", lambda _: zipped.getvalue())

    for path in files():
        for read in (cp.NNModel, network.load):
            with pytest.raises(cp.FormatError, match=r"pickle.*torch\.export\.save"):
                read(path)
    assert not marker.path.exists()
    pickle.loads(plain)
    assert marker.path.exists()


def test_damaged_and_foreign_files(saved, tmp_path):
    exported, traced, path = saved("exported", small()), saved("traced", small()), tmp_path / "net.pt2"
    torch.save(small().state_dict(), weights := io.BytesIO())
    np.savez(arrays := io.BytesIO(), x=X)
    unknown = b'"inputs": [{"name": "gain", "arg": {"as_int": 2}, "kind": 2}, {"name": "self"'
    for content, cause in [
        (b"", "empty"),
        (exported.read_bytes()[:-100], "truncated"),
        (traced.read_bytes()[:1000], "truncated"),
        (weights.getvalue(), "weights and no network"),
        (arrays.getvalue(), "neither torch.export nor TorchScript"),
        (b"x,y\n1,2\n", "no file of"),
        (rewritten(exported, "weight_0", lambda x: None).read_bytes(), "lacks its part data/weights/weight_0"),
        (rewritten(exported, "weight_0", lambda x: x[:-4]).read_bytes(), "damaged"),
        (rewritten(exported, "model.json", lambda x: x[:-4]).read_bytes(), "damaged"),
        (
            rewritten(exported, "model.json", lambda x: x.replace(b'"inputs": [{"name": "self"', unknown)).read_bytes(),
            "tanh with arguments.*gain",
        ),
        (rewritten(traced, "data.pkl", lambda x: x[:-9]).read_bytes(), "damaged"),
    ]:
        path.write_bytes(content)
        with pytest.raises(cp.FormatError, match=cause):
            cp.NNModel(path)(X[0])
    with pytest.raises(cp.FormatError, match="No such file"):
        cp.NNModel(tmp_path / "missing.pt2")


def test_the_layout_before_pytorch_2_8(tmp_path):
    from torch._export.serde.serialize import serialize

    parts = serialize(torch.export.export(module := trained(Everything()), (torch.ones(2, 4),)))
    program = json.loads(parts.exported_program)
    for node in program["graph_module"]["graph"]["nodes"]:
        for argument in node["inputs"]:
            del argument["kind"]
    with zipfile.ZipFile(tmp_path / "old.pt2", "w") as archive:
        archive.writestr("serialized_exported_program.json", json.dumps(program))
        for name in ("state_dict", "constants", "example_inputs"):
            archive.writestr(f"serialized_{name}.pt", getattr(parts, name))
    np.testing.assert_allclose(cp.evaluate(cp.NNModel(tmp_path / "old.pt2")(X)), theirs(module), atol=1e-11)
