"""A cost model of your own: ridge regression on the plan features."""

import numpy as np
import pandas as pd

import costmodel


class Ridge(costmodel.CostModel):
    def __init__(self, penalty=1.0, weights=None):
        self.penalty = penalty
        self.weights = pd.Series(weights, dtype=float)  # by feature

    def fit(self, groups, seed=0):
        tables = [costmodel.plan_features(group.task, group.device, group.schedules) for group in groups]
        table = pd.concat(tables).fillna(0)
        x = table.to_numpy(float)
        y = np.log(np.concatenate([group.latency_us for group in groups]))
        solution = np.linalg.solve(x.T @ x + self.penalty * np.eye(x.shape[1]), x.T @ y)
        self.weights = pd.Series(solution, table.columns)

    def predict(self, task, device, schedules):
        table = costmodel.plan_features(task, device, schedules).reindex(columns=self.weights.index).fillna(0)
        return np.exp(table.to_numpy(float) @ self.weights.to_numpy())

    def save_weights(self, folder):
        return {"penalty": self.penalty, "weights": self.weights.to_dict()}

    @classmethod
    def load_weights(cls, folder, state):
        return cls(**state)
