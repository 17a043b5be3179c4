"""Visual-inertial odometry in a sliding window, on a synthetic flight with a stereo camera.

    python examples/visual_inertial.py [--plot PNG]

Each keyframe has a pose, a velocity and the IMU's biases. When the window is full, the oldest keyframe is marginalised
with the landmarks that it saw. What they said about the other keyframes stays in a `Prior`.
"""

import argparse

import numpy as np
from scipy.spatial.transform import Rotation

import caspar as cp

WINDOW, PERIOD, SAMPLES = 6, 0.2, 20
GRAVITY, BASELINE = np.array([0, 0, -9.81]), 0.2
#: Of a pixel over the focal length; of one sample of the gyroscope and of the accelerometer; of the biases' drift.
PIXEL, GYROSCOPE, ACCELEROMETER, DRIFT = 1 / 500, 2e-3, 2e-2, 1e-5
BIASES = np.array([0.004, -0.003, 0.002, 0.05, -0.04, 0.03])


def project(point):
    """The camera looks along the body's y axis."""
    x, depth, z = point[..., 0], point[..., 1], point[..., 2]
    return np.stack([x / depth, (x - BASELINE) / depth, z / depth], -1)


def inertial(first, second, motion, later, integrals, slopes, root):
    """A motion is a velocity and six biases. The IMU's integrals are for zero biases, and are linear in them."""
    turn, velocity, position = (integrals + slopes @ motion[3:]).reshape(3, 3)
    back, shift = first.rotation.inverse(), second.translation - first.translation
    errors = [
        (cp.SO3.exp(-turn) @ back @ second.rotation).log(),
        back @ (later[:3] - motion[:3] - GRAVITY * PERIOD) - velocity,
        back @ (shift - motion[:3] * PERIOD - GRAVITY * PERIOD**2 / 2) - position,
    ]
    return cp.concatenate([root @ cp.concatenate(errors), (later[3:] - motion[3:]) / DRIFT])


class Window:
    def __init__(self, pose, velocity, target):
        self.poses, self.motions = cp.SE3.symbol("poses", (None,)), cp.Symbol("motions", (None, 9))
        self.marks = cp.Symbol("marks", (None, 3))
        imu = [cp.Parameter(name, (None, *shape)) for name, shape in [("integrals", [9]), ("slopes", [9, 6])]]
        steps = self.poses[:-1], self.poses[1:], self.motions[:-1], self.motions[1:]
        flown = cp.vmap(inertial, in_axes=[0] * 6 + [None])(*steps, *imu, whitening())
        frame, mark, seen = (
            cp.Parameter("frame", (None,)),
            cp.Parameter("mark", (None,)),
            cp.Parameter("seen", (None, 3)),
        )
        visual = (project(self.poses[frame].inverse() @ self.marks[mark]) - seen) / PIXEL
        self.spanned = cp.Parameter("spanned", WINDOW - 1)
        self.prior = cp.Prior([self.motions[0], self.poses[self.spanned]])
        cost = self.prior + cp.least_squares(flown) + cp.least_squares(visual, loss=cp.Huber(3.0))
        self.solver = cp.Problem(cost).compile(target=target)

        self.x = {"poses": pose[None], "motions": np.r_[velocity, np.zeros(6)][None], "marks": np.zeros((0, 3))}
        self.rows = {x.name: np.zeros((0, *x.shape[1:])) for x in (*imu, frame, mark, seen)}
        sure = np.r_[[1e2] * 3, [1e2] * 3, [10] * 3, [1e3] * 6, np.zeros(6 * WINDOW - 12)]  # of the first keyframe
        self.arrival = {self.prior.centre: np.r_[self.x["motions"][0], np.tile(pose, WINDOW - 1)]}
        self.arrival[self.prior.root] = np.diag(sure)
        self.names, self.last = [], None

    def add(self, where, **rows):
        for name, new in rows.items():
            where[name] = np.concatenate([where[name], [new]])

    def step(self, readings, sightings):
        if readings is not None:
            self.predict(readings)
        pose = self.x["poses"][-1]
        for name, (left, right, up) in sightings.items():
            if name not in self.names:
                self.names.append(name)
                point = BASELINE / (left - right) * np.array([left, 1, up])
                self.add(self.x, marks=pose[:3] + Rotation.from_quat(pose[3:]).apply(point))
            self.add(self.rows, frame=len(self.x["poses"]) - 1, mark=self.names.index(name), seen=(left, right, up))
        spanned = np.minimum(np.arange(WINDOW - 1), len(self.x["poses"]) - 1)  # while it fills, some places are spare
        params = self.rows | self.arrival | {self.spanned: spanned}
        self.last = self.solver.solve(self.x, params=params, warm_start=self.last, max_iter=3)
        self.x = {name: self.last[name] for name in self.x}
        if len(self.x["poses"]) == WINDOW:
            self.slide()
        return self.last

    def predict(self, readings):
        pose, motion, integrals = self.x["poses"][-1], self.x["motions"][-1], integrate(readings)
        slopes = np.transpose([(integrate(readings - 1e-6 * bias) - integrals) / 1e-6 for bias in np.eye(6)])
        (turn, velocity, position), ahead = (
            (integrals + slopes @ motion[3:]).reshape(3, 3),
            Rotation.from_quat(pose[3:]),
        )
        position = pose[:3] + motion[:3] * PERIOD + GRAVITY * PERIOD**2 / 2 + ahead.apply(position)
        self.add(self.rows, integrals=integrals, slopes=slopes)
        self.add(self.x, poses=np.r_[position, (ahead * Rotation.from_rotvec(turn)).as_quat()])
        self.add(self.x, motions=np.r_[motion[:3] + GRAVITY * PERIOD + ahead.apply(velocity), motion[3:]])

    def slide(self):
        rows, x = self.rows, self.x
        gone = np.isin(np.arange(len(x["marks"])), rows["mark"][rows["frame"] == 0])
        self.arrival = self.last.marginalize(
            self.prior, [self.poses[0], self.motions[0], self.marks[np.flatnonzero(gone)]]
        )
        kept = ~gone[rows["mark"].astype(int)]
        marks = (np.cumsum(~gone) - 1)[rows["mark"][kept].astype(int)]
        self.rows = {"frame": rows["frame"][kept] - 1, "mark": marks, "seen": rows["seen"][kept]}
        self.rows |= {name: rows[name][1:] for name in ("integrals", "slopes")}
        self.x = {"poses": x["poses"][1:], "motions": x["motions"][1:], "marks": x["marks"][~gone]}
        self.names = [name for name, dropped in zip(self.names, gone) if not dropped]


def integrate(readings, dt=PERIOD / SAMPLES):
    """The turn, and the changes of velocity and position in the first frame, without gravity."""
    turns = [np.eye(3)]
    for step in Rotation.from_rotvec(readings[:, :3] * dt).as_matrix():
        turns.append(turns[-1] @ step)
    changes = np.einsum("kij,kj->ki", turns[:-1], readings[:, 3:]) * dt
    return np.r_[
        Rotation.from_matrix(turns[-1]).as_rotvec(), changes.sum(0), (changes.cumsum(0) - changes / 2).sum(0) * dt
    ]


def whitening():
    """Of the integrals' noise, but for what the gyroscope's adds to the other two."""
    turn, speed = (np.square(noise * PERIOD) / SAMPLES for noise in (GYROSCOPE, ACCELEROMETER))
    covariance = [[turn, 0, 0], [0, speed, speed * PERIOD / 2], [0, speed * PERIOD / 2, speed * PERIOD**2 / 3]]
    return np.kron(np.linalg.inv(np.linalg.cholesky(covariance)), np.eye(3))


def flight(rng, frames=150, dt=PERIOD / SAMPLES):
    """Round a room. Yields the true pose and velocity, the IMU's readings since the last, and what is seen."""
    angle = rng.uniform(0, 2 * np.pi, 300)
    wall = np.c_[9 * np.cos(angle), 9 * np.sin(angle), rng.uniform(-2, 2, 300)]
    turn, position, velocity, readings = (
        Rotation.from_rotvec([0, 0, -np.pi / 2]),
        np.array([4.0, 0, 0]),
        np.array([0, 1.2, 0]),
        None,
    )
    for k in range(frames):
        points = turn.inv().apply(wall - position)
        visible = np.flatnonzero((abs(points[:, [0, 2]]) < 0.6 * points[:, 1:2]).all(1))
        seen = project(points[visible]) + PIXEL * rng.normal(size=(len(visible), 3))
        yield np.r_[position, turn.as_quat()], velocity, readings, dict(zip(visible.tolist(), seen))
        readings = BIASES + rng.normal(size=(SAMPLES, 6)) * np.repeat([GYROSCOPE, ACCELEROMETER], 3)
        for t, reading in zip(k * PERIOD + dt * np.arange(SAMPLES), readings):
            rate, acceleration = (
                np.array([0.1 * np.cos(2 * t), 0.1 * np.cos(3 * t), 0.3]),
                -0.09 * position + [0, 0, 0.5 * np.cos(t)],
            )
            reading += np.r_[rate, turn.inv().apply(acceleration - GRAVITY)]
            position, velocity = position + velocity * dt + acceleration * dt**2 / 2, velocity + acceleration * dt
            turn *= Rotation.from_rotvec(rate * dt)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", default="auto")
    parser.add_argument("--plot", metavar="PNG")
    args = parser.parse_args()
    frames = list(flight(np.random.default_rng(0)))
    window, errors, sigmas, seconds = Window(*frames[0][:2], args.target), [], [], []
    for pose, _, readings, sightings in frames:
        result = window.step(readings, sightings)
        errors.append(Rotation.from_quat(pose[3:]).inv().apply(result["poses"][-1, :3] - pose[:3]))
        sigmas.append(np.sqrt(result.covariance(window.poses[-1]).diagonal()[:3]))
        seconds.append(result.seconds.setup + result.seconds.solve)
    errors, sigmas, biases = np.array(errors), np.array(sigmas), result["motions"][-1, 3:]
    print(f"{len(frames)} keyframes, {1e3 * np.median(seconds):.2f} ms a solve")
    print(
        f"The last position is {np.linalg.norm(errors[-1]):.3f} m off, with a σ of {np.linalg.norm(sigmas[-1]):.3f} m"
    )
    print(f"The biases are {biases.round(4)}, and truly {BIASES}")
    if args.plot:
        from matplotlib.figure import Figure

        figure, time = Figure(figsize=(8, 6), layout="constrained"), PERIOD * np.arange(len(frames))
        for axes, error, sigma, name in zip(
            figure.subplots(3, sharex=True), errors.T, sigmas.T, ("along", "ahead", "up")
        ):
            axes.fill_between(time, -3 * sigma, 3 * sigma, color="0.85", label="3σ")
            axes.plot(time, error, label="error")
            axes.set(ylabel=f"{name} (m)")
        axes.set(xlabel="time (s)")
        axes.legend()
        figure.savefig(args.plot, dpi=120)
    assert (abs(errors) < 4 * sigmas).all() and abs(biases - BIASES).max() < 0.01


if __name__ == "__main__":
    main()
