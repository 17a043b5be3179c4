"""The arm of examples/arm.py in Pinocchio, and its problem with penalised obstacles in Crocoddyl."""

import crocoddyl as cr
import numpy as np
import pinocchio as pin

from examples import arm


def robot():
    """The model, with frames at the elbow, the wrist and the hand."""
    model, joints = pin.Model(), (pin.JointModelRX, pin.JointModelRY, pin.JointModelRZ)
    for k, axis in enumerate(arm.AXES):
        joint = model.addJoint(k, joints[axis](), pin.SE3(np.eye(3), arm.OFFSETS[k]), f"joint {k}")
        inertia = pin.Inertia(arm.MASSES[k], arm.CENTRES[k], np.diag(arm.MOMENTS[k]))
        model.appendBodyToJoint(joint, inertia, pin.SE3.Identity())
    for name, joint, point in (("elbow", 3, arm.OFFSETS[3]), ("wrist", 5, arm.OFFSETS[5]), ("hand", 7, arm.HAND)):
        model.addFrame(pin.Frame(name, joint, pin.SE3(np.eye(3), point), pin.FrameType.OP_FRAME))
    model.effortLimit = arm.TORQUES
    return model


def accelerations(q, v, u):
    model = robot()
    return pin.aba(model, model.createData(), q, v, u).copy()


def solver(n, weight, goal, states, torques):
    """A function that takes iterations from this start. Crocoddyl halves squares, and weighs a step by its length."""
    model, h = robot(), arm.DURATION / n
    state = cr.StateMultibody(model)

    def stage(to_goal, speeds, effort, obstacles):
        costs = cr.CostModelSum(state, 7)

        def add(weight, residual, *activation):
            costs.addCost(f"cost {len(costs.costs)}", cr.CostModelResidual(state, *activation, residual), 2 * weight)

        def offset(frame, point):
            return cr.ResidualModelFrameTranslation(state, model.getFrameId(frame), point, 7)

        add(to_goal, offset("hand", goal))
        add(speeds, cr.ResidualModelState(state, 7), cr.ActivationModelWeightedQuad(np.repeat([0.0, 1.0], 7)))
        if effort:
            add(effort, cr.ResidualModelControl(state, 7), cr.ActivationModelWeightedQuad(arm.TORQUES**-2))
        for frame in ("elbow", "wrist", "hand"):
            for centre in arm.OBSTACLES:
                add(obstacles, offset(frame, centre), cr.ActivationModel2NormBarrier(3, arm.RADIUS))
        dynamics = cr.DifferentialActionModelFreeFwdDynamics(state, cr.ActuationModelFull(state), costs)
        return cr.IntegratedActionModelEuler(dynamics, h)

    problem = cr.ShootingProblem(arm.START, [stage(10, 0.3, 0.1, weight / h)] * n, stage(100, 1, 0, weight))
    problem.nthreads = 1
    fddp, start = cr.SolverBoxFDDP(problem), (list(states.copy()), list(torques.copy()))

    def solve(iterations, logged=True):
        """The cost after each, if they are logged."""
        log = cr.CallbackLogger()
        fddp.setCallbacks([log] if logged else [])
        fddp.solve(*start, iterations)
        return [cost if gap < 1e-9 else np.inf for cost, gap in zip(log.costs, log.ffeass)]

    return solve
