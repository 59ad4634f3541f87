"""A linear model trained on a strategy and in NumPy. One process and several run the same code."""

import numpy as np

import xlaops
from xlaops import Variable, state

RATE = 0.1
START = np.array([0.5, -1.0, 2.0], np.float32)


def batches(sizes):
    rng = np.random.default_rng(3)
    inputs = [rng.normal(size=(size, 3)).astype(np.float32) for size in sizes]
    return [(x, x @ np.float32([1, 2, 3]) + 0.5) for x in inputs]


def by_hand(data):
    """Returns the loss before each step and the final weights, bias last."""
    weights, losses = np.append(START, 0).astype(np.float64), []
    for x, y in data:
        x = np.column_stack([x, np.ones(len(x))])
        error = x @ weights - y
        losses.append(np.mean(error**2))
        weights = weights - RATE * 2 * x.T @ error / len(x)
    return losses, weights


class Trainer:
    def __init__(self, strategy, start=START):
        self.strategy = strategy
        with strategy.scope():
            self.variables = {"kernel": Variable(start), "bias": Variable(0.0)}

    def _loss(self, x, y):
        return xlaops.nn.compute_average_loss(
            (x @ self.variables["kernel"] + self.variables["bias"] - y) ** 2
        )

    def _on_replica(self, batch):
        return state.value_and_grad(self._loss, self.variables)(*batch)

    def step(self, batch):
        strategy = self.strategy
        loss, gradients = strategy.run(self._on_replica, (batch,))
        for name, variable in self.variables.items():
            gradient = strategy.reduce(xlaops.VariableAggregation.SUM, gradients[name], destinations=variable)
            strategy.update(variable, lambda v, g: v.assign_sub(RATE * g), gradient)
        return strategy.reduce("sum", loss)

    def weights(self):
        return np.append(*(self.strategy.read_var(self.variables[name]) for name in ("kernel", "bias")))
