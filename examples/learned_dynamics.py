"""Steer a pendulum whose dynamics are known only as a small network, trained here in PyTorch.

python examples/learned_dynamics.py [--plot PNG]
"""

import argparse

import numpy as np
import torch

import caspar as cp

STEPS, STEP, GOAL = 40, 0.1, np.array([1.0, 0.0])


def true_rate(z):
    """From the angle, its rate and the torque."""
    return torch.stack([z[..., 1], z[..., 2] - torch.sin(z[..., 0]) - 0.2 * z[..., 1]], -1)


def trained():
    torch.manual_seed(0)
    layers = torch.nn.Linear(3, 16), torch.nn.Tanh(), torch.nn.Linear(16, 16), torch.nn.Tanh(), torch.nn.Linear(16, 2)
    network, samples = torch.nn.Sequential(*layers).double(), 3 * torch.rand(300, 3, dtype=torch.float64) - 1.5
    optimizer = torch.optim.LBFGS(network.parameters(), max_iter=300, line_search_fn="strong_wolfe")

    def loss():
        optimizer.zero_grad()
        (value := ((network(samples) - true_rate(samples)) ** 2).mean()).backward()
        return value

    optimizer.step(loss)
    return network


def roll_out(rate, torques):
    states = [torch.zeros(2, dtype=torch.float64)]
    for torque in torques:
        states.append(states[-1] + STEP * rate(torch.cat([states[-1], torque])))
    return torch.stack(states)


def draw(path, planned, flown):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="angle", title="The plan, and the true pendulum under it")
    axes.plot(planned[:, 0], label="planned with the network")
    axes.plot(flown[:, 0], "--", label="true")
    axes.legend()
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", default="auto")
    parser.add_argument("--plot", metavar="PNG")
    args, network = parser.parse_args(), trained()

    x, u = cp.Symbol("x", (STEPS + 1, 2)), cp.Symbol("u", (STEPS, 1))
    motion = cp.FiniteDifference(cp.NNModel(network), x, u, STEP, "euler")
    result = cp.Problem(cp.Sum(u**2) + 100 * cp.Sum((x[-1] - GOAL) ** 2), [motion, x[0] == 0]).solve(target=args.target)
    print(result)

    torques = torch.tensor(result[u], requires_grad=True)
    states = roll_out(network, torques)
    ((torques**2).sum() + 100 * ((states[-1] - torch.tensor(GOAL)) ** 2).sum()).backward()
    drift, slope = np.abs(states.detach().numpy() - result[x]).max(), torques.grad.abs().max().item()
    print(f"By PyTorch, the states agree to {drift:.1e}, and the cost's gradient by the torques is {slope:.1e}")
    if args.plot:
        draw(args.plot, result[x], roll_out(true_rate, torques.detach()))
    assert result.success and drift < 1e-7 and slope < 1e-5


if __name__ == "__main__":
    main()
