"""Keep a PyTorch layer's weight orthogonal, W·Wᵀ = I, by projecting it after each training step.

python examples/orthogonal_weights.py [--plot PNG]

On a GPU the weight is read where it lies, and the answer comes back as a tensor there.
"""

import argparse

import torch

import caspar as cp

ROWS, COLUMNS = 4, 10


def projector(target):
    """A function from a weight to the nearest orthogonal one. Each solve starts from the last."""
    weight = cp.Parameter("weight", (ROWS, COLUMNS))
    frame = cp.Symbol("frame", value=torch.eye(COLUMNS, ROWS), manifold=cp.Stiefel(COLUMNS, ROWS))
    solver, last = cp.Problem(cp.Sum((frame.T - weight) ** 2)).compile(target=target), None

    def project(tensor):
        nonlocal last
        last = solver.solve(params={weight: tensor}, warm_start=last)
        assert last.success, last.message
        return torch.as_tensor(last[frame]).T

    return project


def draw(path, losses, errors):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, values, title in zip(figure.subplots(1, 2), (losses, errors), ("Loss", "Distance from the polar factor")):
        axes.semilogy(values)
        axes.set(title=title, xlabel="training step")
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--plot", metavar="PNG")
    args, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"

    torch.manual_seed(0)
    layer = torch.nn.Linear(COLUMNS, ROWS, bias=False).to(device)
    inputs, truth = torch.randn(256, COLUMNS).to(device), torch.linalg.qr(torch.randn(COLUMNS, ROWS)).Q.to(device)
    optimizer, project, losses, errors = torch.optim.SGD(layer.parameters(), lr=0.3), projector(device), [], []
    for _ in range(100):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(layer(inputs), inputs @ truth)
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            u, _, vt = torch.linalg.svd(layer.weight.double(), full_matrices=False)
            projected = project(layer.weight)
            layer.weight.copy_(projected)
        losses.append(loss.item())
        errors.append((projected - u @ vt).abs().max().item())
    print(f"Loss {losses[0]:.3g} -> {losses[-1]:.3g}; every projection is within {max(errors):.1e} of the polar factor")
    if args.plot:
        draw(args.plot, losses, errors)
    assert max(errors) < 1e-6 and losses[-1] < 1e-4


if __name__ == "__main__":
    main()
