"""A cost model of your own: ridge regression on the plan features."""

import numpy as np
import pandas as pd

import costmodel


class Ridge(costmodel.CostModel):
    def __init__(self, penalty=1.0, weights=None):
        self.penalty, self.weights = penalty, pd.Series(weights, dtype=float)

    def fit(self, groups, seed=0):
        table = pd.concat(costmodel.plan_features(g.task, g.device, g.schedules) for g in groups).fillna(0)
        x, y = table.to_numpy(float), np.log(np.concatenate([group.latency_us for group in groups]))
        self.weights = pd.Series(np.linalg.solve(x.T @ x + self.penalty * np.eye(x.shape[1]), x.T @ y), table.columns)

    def predict(self, task, device, schedules):
        table = costmodel.plan_features(task, device, schedules).reindex(columns=self.weights.index).fillna(0)
        return np.exp(table.to_numpy(float) @ self.weights.to_numpy())

    def save_weights(self, folder):
        return {"penalty": self.penalty, "weights": self.weights.to_dict()}

    @classmethod
    def load_weights(cls, folder, state):
        return cls(**state)
